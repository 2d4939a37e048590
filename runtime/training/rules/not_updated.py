"""A parameter gets gradients, and nothing ever changes it."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gradlint.runtime.codes import parameter_not_updated
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.optimisers import optimisers_alive
from gradlint.runtime.record.provenance import bits
from gradlint.runtime.source import staging
from gradlint.runtime.source.parameter_names import own_parameters
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, OptimiserState, Pass
from gradlint.runtime.training.norms import norms_of
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_LEAST_STEPS = 2
_NEARLY_ALL = 0.95


class NotUpdated(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._sites, self._provenances = loop.recorder.sites, loop.provenances
        self._unheld: set[Gradient] = set()
        """The gradients that no optimiser was found to hold when the heap was searched."""
        self._held_elsewhere: set[int] = set()
        self._losses: set[object] = set()
        self._feeds: dict[int, int] = collections.defaultdict(int)
        """For each parameter's mask, the parameters of the layers that come after it."""
        self._uses: set[tuple[int, int]] = set()
        """The mask of each layer's weights, with that of the parameters behind its input."""
        self._ran_without_graph = 0

    def saw_losses(self, losses: Sequence[object], *, is_outermost: bool) -> None:
        for loss in losses:
            if isinstance(loss, Tensor):
                self._ran_without_graph |= self._provenances.of(loss).lost

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        if source.loss in self._losses:
            return
        self._losses.add(source.loss)
        for call in watch.flows:
            weights = sum({item.provenance.live for item in call.inputs if item.is_parameter})
            if weights:
                self._uses.add((weights, call.provenance.live & ~weights))
            for bit in bits(call.provenance.live & ~weights) if weights else ():
                self._feeds[1 << bit] |= weights

    def faults(self) -> Iterator[LoopFault]:
        states = list(self.history.optimisers.values())
        if not (states and max(each.steps for each in states) >= _LEAST_STEPS):
            return
        held = {id(tensor): tensor for state in states for tensor in state.tensors}
        if not (left := self._unchanged(held)):
            return
        modules = [module for model in self._sites.models for module in model.modules()]
        owners = {id(p): module for module in modules for p in own_parameters(module).values()}
        trained = [t for t in held.values() if self.history.find(t) is not None]
        orphans = [t for t in held.values() if id(t) not in owners and not self.history.find(t)]
        shapes = {orphan.shape for orphan in orphans if orphan.requires_grad}
        replaced = [each for each in left if each.shape in shapes]
        if replaced:
            stand_ins = {id(each) for each in orphans if any(each.shape == p.shape for p in left)}
            state = max(states, key=lambda each: len(stand_ins.intersection(map(id, each.tensors))))
            cause = (
                "the optimiser holds other tensors in their place, which the model no longer uses"
            )
            yield self._fault(
                state, replaced, cause, "build the optimiser after the model is final"
            )
            return
        # A network that an input is optimised through, or that is in eval mode, is a fixed one.
        left = [p for p in left if id(p) not in owners or owners[id(p)].training]
        if not left or not any(isinstance(tensor, Parameter) for tensor in trained):
            return
        # Of several optimisers, the one that applies the loss which reaches them.
        passes = self.history.of(left[0]).passes[-1:]
        state = max(states, key=lambda s: (any(s in each.appliers for each in passes), s.steps))
        is_in_model = any(id(tensor) in owners for tensor in trained)
        if is_in_model and (hidden := [p for p in left if self._is_unregistered(p, owners)]):
            cause = "they are not among the model's `parameters()`"
            yield self._fault(
                state, hidden, cause, "keep them in an `nn.ModuleList` or `nn.ParameterList`"
            )
            return
        made, loaded = self._provenances.made_as, self.history.loaded
        newer = [p for p in left if made.get(id(p), -1) >= state.newer_than > 0]
        if newer := [p for p in newer if id(p) not in loaded]:
            cause = "they were made after the optimiser"
            cure = "build the optimiser last, or call `add_param_group`"
            fault = self._fault(state, newer, cause, cure)
            fault.may_be_staged = self._may_join_later(states)
            yield fault
            return
        fault = self._fault(state, left, "no optimiser holds them", None)
        fault.is_note = self._is_like_a_backbone(left, trained) or self._is_a_judge(left, trained)
        fault.may_be_staged = self._may_join_later(states)
        yield fault

    def _is_a_judge(self, left: Sequence[Tensor], trained: Sequence[Tensor]) -> bool:
        """As for a perceptual loss, it runs on the model's output and also on the target."""
        own, others = self._bits(left), self._bits(trained)
        on_output, on_target = 0, self._ran_without_graph
        for weights, behind in self._uses:
            if behind & others:
                on_output |= weights
            else:
                on_target |= weights
        return not own & ~(on_output & on_target)

    def _may_join_later(self, states: Sequence[OptimiserState]) -> bool:
        """Whether the source could add parameters to an optimiser, or build another one."""
        built = [line for each in states for line in each.built_by]
        if any(map(staging.is_in_loop, built)):
            return True
        names = {name for name, each in vars(torch.optim).items() if isinstance(each, type)}
        names |= {type(each.optimiser()).__name__ for each in states}
        running = self.history.backward_lines
        builders = {line.code for line in built} - {line.code for line in running}
        names |= {code.co_name for code in builders} | {"add_param_group"}
        ran = {(line.path, line.number) for line in built}
        calls = staging.calls_to(names, running)
        return any((line.path, line.number) not in ran for line in calls)

    def _unchanged(self, held: dict[int, Tensor]) -> list[Tensor]:
        gradients = [
            gradient
            for key, gradient in self.history.gradients.items()
            if gradient.is_parameter and key not in held
        ]
        if not self._unheld.issuperset(gradients):
            # An optimiser that was built before the trace is known only once it steps.
            self._unheld, self._held_elsewhere = set(gradients), set().union(*optimisers_alive())
        pairs = [
            (leaf, gradient)
            for gradient in gradients
            if (leaf := gradient.leaf()) is not None and id(leaf) not in self._held_elsewhere
            if leaf.requires_grad and gradient.first_weight is not None
        ]
        norms = norms_of([leaf for leaf, _ in pairs])
        still = [
            pair for pair, now in zip(pairs, norms, strict=True) if now == pair[1].first_weight
        ]
        # A narrow weight may round away the small updates that its master copy gets.
        has_masters = len(still) < len(pairs) or not all(map(self.history.find, held.values()))
        return [leaf for leaf, gradient in still if not (gradient.is_used and has_masters)]

    def _is_unregistered(self, parameter: Tensor, owners: dict[int, Module]) -> bool:
        """Whether a module that ran keeps it, or its layer, in a plain container."""
        if id(parameter) in owners:
            return False
        for module in {each for model in self._sites.models for each in model.modules()}:
            for name, value in vars(module).items():
                items = value.values() if type(value) is dict else value
                for item in items if type(value) in (list, tuple, dict) and name[0] != "_" else ():
                    inside = (
                        item.parameters() if isinstance(item, Module) and item.training else [item]
                    )
                    if any(each is parameter for each in inside):
                        return True
        return False

    def _is_like_a_backbone(self, left: Sequence[Tensor], trained: Sequence[Tensor]) -> bool:
        """Pretrained or, if that is unknown, nearly the whole model, or its larger, first part."""
        if all(id(each) in self.history.loaded for each in left):
            return True
        if all(id(each) in self._provenances.initialised for each in left):
            return False
        size = sum(each.numel() for each in left)
        if size >= _NEARLY_ALL * (size + sum(each.numel() for each in trained)):
            return True
        own, others = (self._bits(each) for each in (left, trained))
        upstream = sum(bit for bit, feeds in self._feeds.items() if feeds & others)
        is_first = not own & ~upstream and not any(
            feeds & own for bit, feeds in self._feeds.items() if bit & others
        )
        return is_first and len(left) >= len(trained)

    def _bits(self, tensors: Sequence[Tensor]) -> int:
        return sum(
            self._provenances.bit_of(each) for each in tensors if isinstance(each, Parameter)
        )

    def _fault(
        self, state: OptimiserState, left: Sequence[Tensor], cause: str, cure: str | None
    ) -> LoopFault:
        made_at = self._provenances.made_at.get(id(left[0]))
        steps = max(each.steps for each in self.history.optimisers.values())
        return LoopFault(
            parameter_not_updated.RULE,
            f"{{names}} got gradients, and did not change in {steps} steps: {cause}",
            state.built_at or made_at or state.stepped_at,
            steps,
            left,
            [(made_at, "made here")],
            help=cure,
        )
