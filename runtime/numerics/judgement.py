"""What holding a claimed gradient against measurements has shown of some inputs."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gradlint.runtime.numerics.comparison import Comparison
from gradlint.runtime.numerics.differentiable import Differentiable


class Agreement(enum.Enum):
    AGREES = enum.auto()
    BOTH_ZERO = enum.auto()
    DISAGREES = enum.auto()
    KINKED = enum.auto()
    NOISY = enum.auto()
    NOT_FINITE = enum.auto()


_UNDECIDED = {
    Agreement.KINKED: "its output jumps or bends too sharply to measure a slope{where}; try other "
    "input values, or declare `# gradlint: surrogate` if the gradient is an estimate",
    Agreement.NOISY: "rounding hides how its output changes{where}; let it return or run in "
    "float32, or try smaller tensors",
    Agreement.NOT_FINITE: "its values or gradients are NaN or Inf near these inputs{where}; try "
    "inputs further from the edge of its domain",
}


@dataclass
class Judgement:
    result: Agreement
    function: Differentiable
    """Where the comparison was made: at the real values, or at generic ones nearby."""
    indices: Sequence[int]
    comparison: Comparison | None = None
    factor: float | None = None
    resolutions: Mapping[int, float] = field(default_factory=dict)
    """For each input that agrees, the smallest relative error that would have shown."""
    where: str = ""
    """The part of the input or the incoming gradient that it is about, as " in its last row"."""
    is_rough: bool = False
    """Small steps met many jumps, which may be the rounding of a narrower kernel inside."""

    @property
    def holds(self) -> bool:
        return self.result in (Agreement.AGREES, Agreement.BOTH_ZERO)

    @property
    def doubt(self) -> str | None:
        """Why it is undecided, and what to do about it."""
        reason = _UNDECIDED.get(self.result)
        return reason and reason.format(where=self.where)
