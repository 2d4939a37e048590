"""The base class of the loop's rules: the events that a rule is told of, and what it answers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.autograd.graph import Node

from gradlint.core.registry import modules_in
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.training import rules
from gradlint.runtime.training.communication import Collective
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Clip, Gradient, OptimiserState, Pass
from gradlint.runtime.training.updates import Update
from gradlint.runtime.training.wording import LoopFault


class LoopRule:
    """Override the events that the rule needs, remember what they show, and answer in `faults`.

    The events are listed in the order in which a training step raises them.
    """

    def __init__(self, loop: LoopContext) -> None:
        self.loop, self.history = loop, loop.history

    def saw_op(self, op: Callee, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """The program is about to call a torch function. This runs for every op: keep it cheap."""

    def saw_collective(self, collective: Collective) -> None:
        """The program is about to exchange tensors with other ranks."""

    def before_pass(self) -> None:
        """An outermost backward is about to run, so `.grad` still holds what was left in it."""

    def saw_losses(self, losses: Sequence[object], *, is_outermost: bool) -> None:
        """Any backward starts from these tensors or gradient edges, even one that will raise."""

    def saw_nested_backward(self, roots: Sequence[Node | None], inputs: Sequence[object]) -> None:
        """A custom Function's backward runs a backward of its own."""

    def after_backward(self, roots: Sequence[Node | None], watch: BackwardObserver) -> None:
        """Any backward has ended: `autograd.grad` too, and one that raised."""

    def after_twin_pass(self, watch: BackwardObserver) -> None:
        """The eager twin of compiled code has run its backward. `after_pass` follows."""

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        """A backward has filled `.grad`. `watch.flows` has its calls, still with their tensors."""

    def after_clipping(self, clip: Clip) -> None:
        """`clip_grad_norm_` or `clip_grad_value_` has run, with a bound that could matter."""

    def before_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        """An optimiser is about to apply `gradients`, which backward passes have filled."""

    def after_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        """The optimiser has applied them. Their norms are in `norm_after_step`."""

    def after_update(self, state: OptimiserState | None, updates: Sequence[Update]) -> None:
        """What a step did to each weight. `state` is None for an update that is written by hand."""

    def faults(self) -> Iterable[LoopFault]:
        """All that the steps so far show. It is asked again after each pass and each step."""
        return ()

    @property
    def wants_more_steps(self) -> bool:
        """Whether the trace should go on, though the rule has no fault to report yet."""
        return False


def all_loop_rules() -> list[type[LoopRule]]:
    return [
        value
        for module in modules_in(rules.__name__)
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, LoopRule)
        if value.__module__ == module.__name__
    ]
