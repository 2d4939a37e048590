"""A step applies what another phase's loss left behind, as in a GAN."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from gradlint.runtime.codes import (
    foreign_gradient,
)
from gradlint.runtime.loop.history import Gradient, History, Pass, Stepper
from gradlint.runtime.loop.rule import LoopRule
from gradlint.runtime.loop.wording import Lead

_KEPT = 8


class Foreign(LoopRule):
    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._seen: dict[Stepper, list[tuple[Pass, Lead]]] = collections.defaultdict(list)

    def before_step(self, stepper: Stepper, gradients: Sequence[Gradient]) -> None:
        for gradient in gradients if len(self._seen[stepper]) < _KEPT else ():
            own = gradient.passes[-1]
            for other in gradient.passes[:-1]:
                # Its phase was over, closed by another optimiser's step, before this one's began.
                is_over = any(
                    by is not stepper and at < own.number for by, at in other.appliers.items()
                )
                if is_over and other.loss != own.loss and stepper not in other.appliers:
                    self._seen[stepper].append((own, self._lead(stepper, gradients, other, own)))
                    return

    @staticmethod
    def _lead(stepper: Stepper, gradients: Sequence[Gradient], other: Pass, own: Pass) -> Lead:
        return Lead(
            foreign_gradient.RULE,
            f"step {stepper.steps + 1} of this optimiser also applies to {{names}} what another "
            "optimiser's loss left in their gradients",
            own.line,
            stepper.steps + 1,
            [gradient.leaf() for gradient in gradients if other in gradient.passes],
            [(other.line, "the other loss's backward"), (stepper.stepped_at, "applied here")],
        )

    def leads(self, *, may_go_on: bool) -> Iterator[Lead]:
        for seen in self._seen.values():
            # A trunk under several heads has no loss of its own, and is meant to get them all.
            if leads := [lead for own, lead in seen if len(own.appliers) == 1]:
                leads[0].is_note = len(leads) < 2
                yield leads[0]
