"""Whether a custom Function sends gradient to the parameters that it was not passed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch.autograd.graph import Node
from torch.nn import Parameter

from gradlint.runtime import internals
from gradlint.runtime.record import ownership
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.provenance import ProvenanceTable


class Captures:
    """A checkpoint or a reversible layer does, by a nested backward pass."""

    def __init__(self, provenances: ProvenanceTable) -> None:
        self._provenances = provenances
        self._dropped = self._reached_inside = self._reached_outside = 0

    @property
    def unreached(self) -> int:
        """The parameters that only seemed to lie on the way back from a loss."""
        return self._dropped & ~(self._reached_inside | self._reached_outside)

    def saw_nested_backward(self, roots: Sequence[Node | None], inputs: Sequence[object]) -> None:
        """With `inputs`, no other leaf gets a gradient."""
        if self._provenances.captures:
            reached = self._behind(roots)
            self._reached_inside |= reached & self._mask_of(inputs) if inputs else reached

    def saw_backward(self, roots: Sequence[Node | None], calls: Iterable[Call]) -> None:
        for capture in filter(None, map(self._provenances.captures.get, calls)):
            if not capture.parameters & self._reached_inside:
                capture.cut.parameters |= capture.parameters
                self._dropped |= capture.parameters
        if self.unreached:
            self._reached_outside |= self._behind(roots)

    def _behind(self, roots: Sequence[Node | None]) -> int:
        accumulators = filter(internals.is_accumulator, ownership.walk(roots))
        return self._mask_of(map(internals.accumulated_leaf, accumulators))

    def _mask_of(self, leaves: Iterable[object]) -> int:
        return sum(
            {self._provenances.bit_of(each) for each in leaves if isinstance(each, Parameter)}
        )
