"""A step applies gradients that are still scaled, or the scaler never lets a step happen."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from gradlint.runtime import internals
from gradlint.runtime.codes import loss_scale_misuse
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, OptimiserState, grad_of
from gradlint.runtime.training.norms import norms_of
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_MOST_SKIPS = 32
"""By then the scale has been halved from any usual start to far below one."""
_MOST_SKIPS_UNCLEARED = 3


class LossScaling(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._never_undone: dict[OptimiserState, LoopFault] = {}
        self._skips = self._skips_uncleared = 0
        """In a row."""
        self._stuck: LoopFault | None = None

    def before_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        self._skips, self._skips_uncleared, self._stuck = 0, 0, None
        is_still_scaled = bool(gradients) and all(
            each.passes[-1].is_scaled and not (each.is_unscaled or each.is_used or each.is_opaque)
            for each in gradients
        )
        if not is_still_scaled or state in self._never_undone:
            return
        scale = internals.loss_scale(self.history.scaler)
        if scale is not None and (factor := float(scale)) != 1:
            self._never_undone[state] = LoopFault(
                loss_scale_misuse.RULE,
                f"this step applies the gradients of {{names}} while they are still scaled by "
                f"{factor:g}",
                state.stepped_at,
                state.steps + 1,
                [each.leaf() for each in gradients],
                [(gradients[0].passes[-1].line, "the backward of the scaled loss")],
                {"scale": factor},
            )

    def before_pass(self) -> None:
        last = self.history.passes[-1] if self.history.passes else None
        if last is None or not last.is_scaled or last.appliers:
            return
        if not (examined := [each for each in last.leaves if each.is_unscaled]):
            return
        kept = [each for each in examined if each.passes]
        is_spoilt = not all(math.isfinite(norm or 0) for norm in norms_of([*map(grad_of, kept)]))
        self._skips += 1
        self._skips_uncleared = self._skips_uncleared + 1 if is_spoilt else 0
        if self._skips_uncleared >= _MOST_SKIPS_UNCLEARED:
            cause = "an overflow in the gradients of {names} is never cleared"
            cure = "clear the gradients after every step, whether it was skipped or not"
        elif self._skips >= _MOST_SKIPS:
            cause = "the gradients of {names} are not finite at any scale"
            cure = "find the op that overflows, and compute it in float32"
        else:
            return
        self._stuck = LoopFault(
            loss_scale_misuse.RULE,
            f"the loss scaler has skipped {self._skips} steps in a row: {cause}",
            last.line,
            last.number,
            [each.leaf() for each in examined],
            evidence={"skipped": self._skips},
            help=cure,
        )

    def faults(self) -> Iterable[LoopFault]:
        return [*self._never_undone.values(), *filter(None, [self._stuck])]
