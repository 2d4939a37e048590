"""Every update moves all the weights along the gradient of an error."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from torch.nn import Parameter

from gradlint.runtime.codes import uphill_update
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import OptimiserState, Pass
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.updates import Update
from gradlint.runtime.training.wording import LoopFault

_LEAST_UPDATES = 2
_ALIGNED = 0.5


class Uphill(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._in_a_row = 0
        self._fault: LoopFault | None = None
        self._has_fixed_model = False

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        if not any(each.is_parameter for each in source.leaves):
            inputs = (item for call in watch.flows for item in call.inputs)
            self._has_fixed_model |= any(item.is_parameter for item in inputs)

    def after_update(self, state: OptimiserState | None, updates: Sequence[Update]) -> None:
        moved = [each for each in updates if each.has_moved]
        if not moved or not self.history.passes:
            return
        source = self.history.passes[-1]
        if not self._climbs(source, moved):
            self._in_a_row, self._fault = 0, None
            return
        self._in_a_row += 1
        cosine = statistics.fmean(each.cosine for each in moved)
        rate = next((each.rate for each in moved if (each.rate or 0) < 0), None)
        cause = "" if rate is None else f", as the learning rate is {rate:g}"
        self._fault = LoopFault(
            uphill_update.RULE,
            f"{self._in_a_row} updates in a row move {{names}} along the gradient of the loss "
            f"(cosine {cosine:.2f}) and not against it{cause}",
            state.stepped_at if state else self.history.used_at or source.line,
            source.number,
            [each.leaf for each in moved],
            [(source.line, "the backward of the loss")],
            {"cosine": cosine},
            # An adversary's ascent is followed by a descent, sooner or later.
            is_open=state is None and bool(self.history.optimisers),
        )

    def _climbs(self, source: Pass, moved: Sequence[Update]) -> bool:
        if any(each.maximises or each.cosine < _ALIGNED for each in moved):
            return False
        # An attack climbs on an input, and leaves the model as it is.
        is_model = any(isinstance(each.leaf, Parameter) for each in moved)
        is_attack = not is_model and (self._has_fixed_model or len(moved) < len(source.leaves))
        if is_attack or 2 * len(moved) <= len(source.leaves):
            return False
        terms = source.terms.read()
        return source.terms.is_whole and bool(terms) and all(each.is_error for each in terms)

    def faults(self) -> Iterator[LoopFault]:
        if self._fault is not None and self._in_a_row >= _LEAST_UPDATES:
            yield self._fault
