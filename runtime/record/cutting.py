"""What each kind of call does to the lineage of its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradlint import ops
from gradlint.runtime import internals
from gradlint.runtime.dtypes import is_inexact
from gradlint.runtime.record import effects, ownership
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.copies import CopyFollower
from gradlint.runtime.record.lineage import (
    NO_LINEAGE,
    UNOWNED_KEY,
    Capture,
    How,
    Lineage,
    Lineages,
    joined,
)
from gradlint.runtime.sites import Line, SiteFinder
from gradlint.runtime.trees import tensors_in

_ESCAPES = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__int__"})
_REWRAPS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_FLAT = ops.STEPS | {"bernoulli", "poisson"}
_AVERAGING = frozenset({"add_", "__iadd__", "lerp_", "index_add_", "scatter_add_", "addcmul_"})
_FILLS = frozenset({"zero_", "fill_", "normal_", "uniform_"})
_READ_FIRST_ONLY = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})


def _lineage_of_node(node: Node) -> Lineage | None:
    if internals.is_accumulator(node):
        return None
    owner = ownership.owner_of(node)
    # A gradient depends on all that its incoming gradient did, so those nodes are walked.
    if owner is not None and not owner.is_derived:
        return owner.call.lineage
    lineage: Lineage | None = internals.metadata_of(node).get(UNOWNED_KEY)
    return lineage


class Cutter:
    def __init__(self, sites: SiteFinder) -> None:
        self.lineages = Lineages(_lineage_of_node)
        self.copies = CopyFollower()
        self.disabled_at: Line | None = None
        """The `with` or decorator that last turned gradients off."""
        self.is_sampling = False
        """Whether that was a distribution's `sample`."""
        self.is_training = False
        self.on_update: Callable[[], None] = lambda: None
        """Told when the program updates a parameter by hand for the first time."""
        self._sites = sites

    def before(self, callee: Callee, tensors: Sequence[Tensor]) -> list[Lineage]:
        """The lineage of each tensor whose values the call reads."""
        name = callee.short_name
        if name.endswith("_like") or name in _FILLS:
            return []
        if name.startswith("new") or name == "copy_":
            tensors = tensors[1:]
        elif name in _READ_FIRST_ONLY:
            tensors = tensors[:1]
        return [self.lineages.of(tensor) for tensor in tensors]

    def of_function_arguments(self, callee: Callee, arguments: Sequence[Any]) -> list[Lineage]:
        """Autograd does not look for a Function's inputs inside a list or a dict."""
        read = [self.lineages.of(each) for each in arguments if isinstance(each, Tensor)]
        containers = [each for each in arguments if not isinstance(each, Tensor)]
        nested = joined(map(self.lineages.of, tensors_in(containers)))
        if nested.live and torch.is_grad_enabled():
            nested = self.lineages.cut(nested, How.NESTED, callee.name, self._sites.current().line)
        return [*read, nested]

    def after(
        self,
        callee: Callee,
        kwargs: Mapping[str, Any],
        tensors: Sequence[Tensor],
        read: Sequence[Lineage],
        results: Sequence[Tensor],
        call: Call | None,
        captured: Sequence[Tensor],
    ) -> None:
        """`captured` are the parameters that foreign code read without being passed them."""
        self.copies.after(callee, tensors, results, call, self.lineages.of)
        lineage = joined(read)
        if captured:
            lineage = joined([lineage, self._of_captured(callee, captured, call)])
        if callee.short_name == "register_hook" and (at := ownership.owner_of(tensors[0].grad_fn)):
            at.call.hooked_at = self._sites.current().line
        if callee.short_name in _ESCAPES:
            self._escape(callee, tensors, lineage)
            return
        if call is not None:
            is_flat = callee.short_name.rstrip("_") in _FLAT or kwargs.get("rounding_mode")
            if (
                is_flat
                and lineage.live
                and callee.kind is Kind.BUILTIN
                and not tensors[0].is_complex()
            ):
                lineage = self.lineages.cut(lineage, How.FLAT, callee.name, call.site.line)
            call.lineage = lineage
        outside = [
            r
            for r in results
            if not r.requires_grad or (r.is_leaf and callee.short_name in _REWRAPS)
        ]
        outside = [r for r in outside if not isinstance(r, torch.nn.Parameter)]
        if callee.short_name in ("broadcast_tensors", "meshgrid") and call is not None:
            return  # Each result comes from one argument, so a constant one has lost nothing.
        if outside and lineage.live:
            lineage = self._cut(lineage, self._how(callee, outside[0]), callee, tensors)
        if outside and (
            lineage.lost or callee.short_name in _FILLS or callee.short_name == "copy_"
        ):
            self.lineages.mark(outside, lineage)

    def note_update(
        self, callee: Callee, tensors: Sequence[Tensor], written: Sequence[Tensor]
    ) -> None:
        """A write to a parameter or its `.data` that brings in another tensor's values."""
        name, lineages = callee.short_name.removeprefix("_foreach_"), self.lineages
        targets = tensors[:1] if name == "data=" else written
        if not targets or len(tensors) <= len(targets):
            return
        is_assignment = name in ("data=", "copy_", "__setitem__")
        for bit in filter(None, map(lineages.parameter_behind, targets)):
            source = lineages.of(tensors[-1])
            is_computed = is_assignment and tensors[-1].grad_fn is not None
            if is_computed and source.live & ~bit and self._sites.is_outside_constructors():
                line = self._sites.current().line
                lineages.assigned[bit] = lineages.cut(source, How.ASSIGNED, callee.name, line)
            # Before training, an assignment is an initialisation.
            is_update = name in _AVERAGING or (is_assignment and self.is_training)
            # One that has a gradient is being stepped by an optimiser.
            is_update &= lineages.parameters[bit.bit_length() - 1].grad is None
            if is_update and not lineages.updated_by_hand & bit:
                lineages.updated_by_hand |= bit
                self.on_update()

    def note_gradients(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """`autograd.grad` without `create_graph` returns constants."""
        lineage = joined(map(self.lineages.of, outputs))
        if lineage.live:
            line = self._sites.current().line
            lineage = self.lineages.cut(lineage, How.NO_GRAPH, "torch.autograd.grad", line)
            self.lineages.mark(gradients, lineage)

    def note_variable(self, variable: Tensor, data: object) -> None:
        """The old `Variable(tensor)` starts a new leaf."""
        computed = [tensor for tensor in tensors_in(data) if tensor.grad_fn is not None]
        lineage = joined(map(self.lineages.of, computed))
        if lineage.live:
            line = self._sites.current().line
            self.lineages.mark([variable], self.lineages.cut(lineage, How.REWRAP, "Variable", line))

    def _of_captured(
        self, callee: Callee, captured: Sequence[Tensor], call: Call | None
    ) -> Lineage:
        lineage = joined(map(self.lineages.of, captured))
        if not lineage.live or callee.kind is Kind.REGION or not torch.is_grad_enabled():
            return lineage
        if call is not None and callee.kind is Kind.CHECKPOINT:
            return lineage
        if call is not None and callee.is_custom:
            # It may differentiate them by itself, as a checkpoint does. Its backward will tell.
            bit = self._cut(NO_LINEAGE, How.CAPTURED, callee, ()).cuts
            self.lineages.captures[call] = Capture(
                self.lineages.cuts[bit.bit_length() - 1], lineage.live
            )
            return lineage._replace(lost=lineage.lost | lineage.live, cuts=lineage.cuts | bit)
        how = How.CHECKPOINT if callee.kind is Kind.CHECKPOINT else How.CAPTURED
        return self._cut(lineage, how, callee, ())

    def _how(self, callee: Callee, result: Tensor) -> How:
        name = callee.short_name
        if not torch.is_grad_enabled():
            is_sample = self.is_sampling and not torch.is_inference_mode_enabled()
            return How.SAMPLE if is_sample else How.NO_GRAD
        if name in ("detach", "detach_"):
            return How.DETACH
        if name == "data":
            return How.DATA
        if name in _REWRAPS:
            return How.REWRAP
        if effects.is_writing_collective(callee):
            return How.COLLECTIVE
        return How.NO_DERIVATIVE if is_inexact(result) else How.DISCRETE

    def _cut(
        self, lineage: Lineage, how: How, callee: Callee, tensors: Sequence[Tensor]
    ) -> Lineage:
        is_placed = (
            how is How.NO_GRAD and self.disabled_at and not torch.is_inference_mode_enabled()
        )
        line = self.disabled_at if is_placed else self._sites.current().line
        is_own_doing = callee.is_custom and how in (How.NO_DERIVATIVE, How.CAPTURED)
        culprit = callee.definition if is_own_doing else None
        lineage = self.lineages.cut(lineage, how, callee.name, line, culprit)
        if how is not How.NO_GRAD and tensors and (owner := ownership.owner_of(tensors[0].grad_fn)):
            owner.call.cuts_of_outputs |= lineage.last_cuts
        return lineage

    def _escape(self, callee: Callee, tensors: Sequence[Tensor], lineage: Lineage) -> None:
        if lineage == NO_LINEAGE or (line := self._sites.current().line) is None:
            return
        if lineage.live:
            how = How.ESCAPE if torch.is_grad_enabled() else How.NO_GRAD
            lineage = self._cut(lineage, how, callee, tensors)
        key = (line, callee.name)
        self.lineages.escapes[key] = joined([self.lineages.escapes.get(key, NO_LINEAGE), lineage])

    def note_parameter(self, parameter: torch.nn.Parameter, data: object) -> None:
        site, rewraps = self._sites.current(), NO_LINEAGE
        # Outside a forward, a parameter made from others is a copy or an initialisation.
        for tensor in tensors_in(data):
            is_computed = tensor.grad_fn is not None and self._sites.is_outside_constructors()
            if is_computed or (site.module and not isinstance(tensor, torch.nn.Parameter)):
                rewraps = self.lineages.of(tensor)
        self.lineages.note_parameter(parameter, rewraps, site.line)
