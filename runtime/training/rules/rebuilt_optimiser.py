"""Each step on the same weights is the first step of a new optimiser that has state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.nn import Parameter

from gradlint.runtime.codes import rebuilt_optimiser
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import OptimiserState
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.samples import Sample
from gradlint.runtime.training.updates import Update
from gradlint.runtime.training.wording import LoopFault

_LEAST_TIMES = 3


class _Series(NamedTuple):
    """First steps in a row, of which each began where the one before had ended."""

    length: int
    weight: Sample


class RebuiltOptimiser(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._series: dict[Line, _Series] = {}
        self._found: dict[Line, LoopFault] = {}

    def after_update(self, state: OptimiserState | None, updates: Sequence[Update]) -> None:
        if state is None or (line := state.built_at) is None:
            return
        first, earlier = updates[0], self._series.pop(line, None)
        has_state = getattr(state.optimiser(), "state", {}).get(first.leaf)
        if state.steps > 1 or not has_state or not isinstance(first.leaf, Parameter):
            self._found.pop(line, None)
            return
        length = earlier.length + 1 if earlier and earlier.weight == first.before else 1
        self._series[line] = _Series(length, first.after)
        if length == _LEAST_TIMES:
            message = f"each of {length} steps in a row on {{names}} had a new optimiser"
            leaves, related = [each.leaf for each in updates], [(state.stepped_at, "the step")]
            self._found[line] = LoopFault(
                rebuilt_optimiser.RULE, message, line, self.history.steps, leaves, related
            )

    def faults(self) -> Iterator[LoopFault]:
        yield from self._found.values()
