"""A step applies what another phase's loss left behind, as in a GAN."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from gradlint.runtime.codes import foreign_gradient
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, OptimiserState, Pass
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_KEPT = 8
_LEAST_TIMES = 2


class Foreign(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._seen: dict[OptimiserState, list[tuple[Pass, LoopFault]]] = collections.defaultdict(
            list
        )

    def before_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        for gradient in gradients if len(self._seen[state]) < _KEPT else ():
            own = gradient.passes[-1]
            for other in gradient.passes[:-1]:
                # Its phase was over, closed by another optimiser's step, before this one's began.
                is_over = any(
                    by is not state and at < own.number for by, at in other.appliers.items()
                )
                if is_over and other.loss != own.loss and state not in other.appliers:
                    self._seen[state].append((own, self._fault(state, gradients, other, own)))
                    return

    @staticmethod
    def _fault(
        state: OptimiserState, gradients: Sequence[Gradient], other: Pass, own: Pass
    ) -> LoopFault:
        return LoopFault(
            foreign_gradient.RULE,
            f"step {state.steps + 1} of this optimiser also applies to {{names}} what another "
            "optimiser's loss left in their gradients",
            own.line,
            state.steps + 1,
            [gradient.leaf() for gradient in gradients if other in gradient.passes],
            [(other.line, "the other loss's backward"), (state.stepped_at, "applied here")],
        )

    @property
    def wants_more_steps(self) -> bool:
        """A generator that waits for its critic may yet apply what the critic's loss has left."""
        for state in self.history.optimisers.values():
            times = len(self._seen[state])
            passes = (each for held in self.history.held_by(state) for each in held.passes)
            if state.steps == times < _LEAST_TIMES and (
                times or any(each.appliers for each in passes)
            ):
                return True
        return False

    def faults(self) -> Iterator[LoopFault]:
        for seen in self._seen.values():
            # A trunk under several heads has no loss of its own, and is meant to get them all.
            if faults := [fault for own, fault in seen if len(own.appliers) == 1]:
                faults[0].is_note = len(faults) < _LEAST_TIMES
                yield faults[0]
