"""A gradient that one step has applied is still there for the next."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from gradlint.runtime.codes import gradient_applied_twice
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, OptimiserState
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_FEW_STEPS = 3


class AppliedTwice(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._found: dict[OptimiserState, tuple[LoopFault, bool]] = {}

    def before_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        stale = [
            gradient
            for gradient in gradients
            if gradient.norm_after_step
            and math.isfinite(gradient.norm_after_step)
            and any(applier is state for _, applier in gradient.applied)
        ]
        if not stale or state in self._found:
            return
        norm = math.hypot(*(gradient.norm_after_step or 0.0 for gradient in stale))
        is_partial = any(gradient.was_cleared for gradient in gradients)
        step, source = state.steps + 1, stale[0].passes[0]
        fault = LoopFault(
            gradient_applied_twice.RULE,
            f"step {step} applies the gradient of {{names}} that step {step - 1} already applied "
            f"(norm {norm:.3g}): nothing cleared it in between",
            state.stepped_at,
            step,
            [gradient.leaf() for gradient in stale],
            [(source.line, "this backward made it")],
            {"norm": norm},
        )
        self._found[state] = (fault, is_partial)

    def faults(self) -> Iterator[LoopFault]:
        for state, (fault, is_partial) in self._found.items():
            # The harm grows with the steps. A program that is over after a few is a trial.
            fault.needs_more_steps = not is_partial and state.steps <= _FEW_STEPS
            yield fault

    @property
    def wants_more_steps(self) -> bool:
        return any(state.steps <= _FEW_STEPS for state in self._found)
