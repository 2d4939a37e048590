"""What a rule of the training loop is told, and what it answers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.training.history import Gradient, GradientHistory, OptimiserState, Pass
from gradlint.runtime.training.wording import LoopFault


class LoopRule:
    def __init__(self, history: GradientHistory) -> None:
        self.history = history

    def after_twin_pass(self, watch: BackwardObserver) -> None:
        """It comes before `after_pass` of the real pass."""

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        """The calls still have their tensors."""

    def before_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        """`gradients` are those that hold something, and that the step is about to apply."""

    def after_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None: ...

    def faults(self, *, may_go_on: bool) -> Iterable[LoopFault]:
        """All that it has to say after the steps so far. A later step may withdraw it."""
        return ()

    @property
    def is_suspicious(self) -> bool:
        """Whether a few more steps would settle something."""
        return False
