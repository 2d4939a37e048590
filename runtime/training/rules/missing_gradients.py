"""Parameters and terms of the loss get no gradient at all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from gradlint.runtime.codes import (
    backward_raises,
    parameter_without_gradient,
    term_without_gradient,
    unused_parameter,
)
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.provenance import How
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.cuts import cure_for, may_be_lifted, place_of
from gradlint.runtime.training.history import Gradient, OptimiserState
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.untrained import Untrained, UntrainedFinder
from gradlint.runtime.training.wording import LoopFault

_STAGED = (How.NO_GRAD, How.DETACH, How.DATA)
"""The cuts with which programs freeze a part of the model for a while."""


class MissingGradients(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._finder = UntrainedFinder(loop.provenances)
        self._sites, self._provenances = loop.recorder.sites, loop.provenances

    def saw_losses(self, losses: Sequence[Any], *, is_outermost: bool) -> None:
        for loss in losses:
            is_tensor = isinstance(loss, Tensor)
            provenance = (
                self._provenances.of(loss) if is_tensor else self._provenances.of_node(loss.node)
            )
            if not is_outermost:
                provenance = provenance._replace(last_cuts=0)
            self._finder.saw_loss(provenance, raised=is_tensor and not loss.requires_grad)

    def saw_nested_backward(self, roots: Sequence[Node | None], inputs: Sequence[object]) -> None:
        self._finder.captures.saw_nested_backward(roots, inputs)

    def after_backward(self, roots: Sequence[Node | None], watch: BackwardObserver) -> None:
        self._finder.saw_backward(roots, watch.flows, self._sites.current().line)

    def before_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        if state.found_nothing and self.history.passes:
            self._finder.saw_idle_step(state.tensors)
        self._finder.saw_applied(each.leaf() for each in gradients)

    def faults(self) -> Iterator[LoopFault]:
        models, groups = self._sites.models, self._finder.groups()
        explained = [each for group in groups for each in group.parameters]
        in_eval = {id(p) for model in models if not model.training for p in model.parameters()}
        for group in groups:
            fault = self._of_untrained(group)
            fault.is_note = self._finder.is_teacher(group, in_eval)
            yield fault
        for line, unused in self._unused(set(map(id, explained))).items():
            message, step = "{names} took no part in any loss", self.loop.results.steps
            leaves, listed = list(unused.values()), list(unused)
            yield LoopFault(unused_parameter.RULE, message, line, step, leaves, names=listed)

    def _unused(self, explained: set[int]) -> dict[Line | None, dict[str, Tensor]]:
        """The parameters of trained models that never ran, by the line that made them and name."""
        finder, provenances = self._finder, self._provenances
        known = provenances.parameters
        trained = {id(each) for bit, each in known.items() if finder.is_trained(bit)}
        unused: dict[Line | None, dict[str, Tensor]] = {}
        for model in self._sites.models:
            ids = {id(each) for each in model.parameters()}
            for name, each in model.named_parameters() if ids & trained else ():
                # Under FSDP, a parameter is empty on the ranks that hold no shard of it.
                is_trainable = each.requires_grad and each.numel() > 0
                # Compiled code sends zeros from an unused output. The finder has looked at those.
                is_blank = each.grad is None or (
                    provenances.has_assigned and bool(provenances.bit_of(each))
                )
                is_idle = is_trainable and is_blank and id(each) not in trained
                if is_idle and id(each) not in explained and not finder.shapes_a_loss(each):
                    unused.setdefault(provenances.made_at.get(id(each)), {})[name] = each
        return unused

    def _of_untrained(self, group: Untrained) -> LoopFault:
        cut, parameters = group.cut, group.parameters
        if group.raises:
            rule, what = backward_raises.RULE, "backward raises, as the loss requires no gradient"
        elif parameters:
            rule, what = parameter_without_gradient.RULE, "no gradient reaches {names}"
        else:
            rule, what = term_without_gradient.RULE, "a term of the loss sends no gradient"
        location, called_at = place_of(cut)
        is_staged = bool(parameters) and cut.how in _STAGED and may_be_lifted(cut, self.history)
        return LoopFault(
            rule,
            f"{what}: {cut.describe()}",
            location,
            self.loop.results.steps,
            parameters,
            [(group.sum_line, "added to the loss here"), (called_at, "called here")],
            {"cut": cut.how.name.lower(), "op": cut.operation},
            cure_for(cut),
            is_open=group.is_waiting and not group.is_whole_loss,
            may_be_staged=is_staged and not group.is_whole_loss,
            names=self.loop.names_in_models(parameters),
        )
