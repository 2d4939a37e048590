"""What each kind of call does to the provenance of its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.distributions import Distribution
from torch.nn import Parameter

from gradlint.core import ops
from gradlint.runtime import internals
from gradlint.runtime.internals.dtypes import is_inexact
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record import effects, ownership
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.copies import CopyFollower
from gradlint.runtime.record.provenance import (
    NO_PROVENANCE,
    UNOWNED_KEY,
    Capture,
    Cut,
    How,
    Provenance,
    ProvenanceTable,
    joined,
)
from gradlint.runtime.record.stack import sampling_distribution
from gradlint.runtime.sites import Line, SiteFinder

ESCAPES = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__int__"})
"""The ops that take a tensor's values out of torch."""
REWRAPS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
ONE_FOR_EACH = frozenset({"broadcast_tensors", "meshgrid"})
"""The ops that return one result for each argument, made from that argument alone."""
_FLAT = ops.STEPS | {"bernoulli", "poisson"}
_AVERAGING = frozenset({"add_", "__iadd__", "lerp_", "index_add_", "scatter_add_", "addcmul_"})
_FILLS = frozenset({"zero_", "fill_", "normal_", "uniform_"})
_READ_FIRST_ONLY = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})


def _provenance_of_node(node: Node) -> Provenance | None:
    if internals.is_accumulator(node):
        return None
    owner = ownership.owner_of(node)
    # A gradient depends on all that its incoming gradient did, so those nodes are walked.
    if owner is not None and not owner.is_derived:
        return owner.call.provenance
    provenance: Provenance | None = internals.metadata_of(node).get(UNOWNED_KEY)
    return provenance


def read_by(callee: Callee, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The tensors whose values an op reads, and not only their shapes."""
    name = callee.short_name
    if name.endswith("_like") or name in _FILLS:
        return []
    if name.startswith("new") or name == "copy_":
        return tensors[1:]
    return tensors[:1] if name in _READ_FIRST_ONLY else tensors


def is_outside(callee: Callee, result: Tensor) -> bool:
    """Whether an op's result has no way back to the op's inputs."""
    if not result.requires_grad or (result.is_leaf and callee.short_name in REWRAPS):
        return True
    # A view that is made under `no_grad` claims to require a gradient, and passes none on.
    return not torch.is_grad_enabled() and result.is_leaf and internals.base_of(result) is not None


class DetachTracker:
    def __init__(self, sites: SiteFinder) -> None:
        self.provenances = ProvenanceTable(_provenance_of_node)
        self.copies = CopyFollower()
        self.disabled_at: Line | None = None
        """The `with` or decorator that last turned gradients off."""
        self.is_sampling = False
        """Whether that was a distribution's `sample`."""
        self._has_rsample = False
        self.is_training = False
        self.on_update: Callable[[], None] = lambda: None
        """Told when the program updates a parameter by hand for the first time."""
        self._sites = sites

    def before(self, callee: Callee, tensors: Sequence[Tensor]) -> list[Provenance]:
        """The provenance of each tensor whose values the call reads."""
        return [self.provenances.of(tensor) for tensor in read_by(callee, tensors)]

    def note_sampling(self, distribution: Distribution | None) -> None:
        """Gradients are being turned off, perhaps by this distribution's `sample`."""
        self.is_sampling = distribution is not None
        self._has_rsample = distribution is not None and distribution.has_rsample

    def of_function_arguments(self, callee: Callee, arguments: Sequence[Any]) -> list[Provenance]:
        """Autograd does not look for a Function's inputs inside a list or a dict."""
        read = [self.provenances.of(each) for each in arguments if isinstance(each, Tensor)]
        containers = [each for each in arguments if not isinstance(each, Tensor)]
        nested = joined(map(self.provenances.of, tensors_in(containers)))
        if nested.live and torch.is_grad_enabled():
            nested = self.provenances.cut(
                nested, How.NESTED, callee.name, self._sites.current().line
            )
        return [*read, nested]

    def after(
        self,
        callee: Callee,
        kwargs: Mapping[str, Any],
        tensors: Sequence[Tensor],
        read: Sequence[Provenance],
        results: Sequence[Tensor],
        call: Call | None,
        captured: Sequence[Tensor],
    ) -> None:
        """`captured` are the parameters that foreign code read without being passed them."""
        self.copies.after(callee, tensors, results, call, self.provenances.of)
        provenance = joined(read)
        if captured:
            provenance = joined([provenance, self._of_captured(callee, captured, call)])
        if callee.short_name == "register_hook" and (at := ownership.owner_of(tensors[0].grad_fn)):
            at.call.hooked_at = self._sites.current().line
        if callee.short_name in ESCAPES:
            self._escape(callee, tensors, provenance)
            return
        if call is not None:
            is_flat = callee.short_name.rstrip("_") in _FLAT or kwargs.get("rounding_mode")
            if (
                is_flat
                and provenance.live
                and callee.kind is Kind.BUILTIN
                and not tensors[0].is_complex()
            ):
                provenance = self.provenances.cut(provenance, How.FLAT, callee.name, call.site.line)
            call.provenance = provenance
        outside = [r for r in results if is_outside(callee, r) and not isinstance(r, Parameter)]
        if callee.short_name in ONE_FOR_EACH and torch.is_grad_enabled():
            return  # A constant result comes from a constant argument, and has lost nothing.
        if outside and provenance.live:
            provenance = self._cut(provenance, self.how(callee, outside[0]), callee, tensors)
        if outside and (
            provenance.lost or callee.short_name in _FILLS or callee.short_name == "copy_"
        ):
            self.provenances.mark(outside, provenance)

    def note_update(
        self, callee: Callee, tensors: Sequence[Tensor], written: Sequence[Tensor]
    ) -> None:
        """A write to a parameter or its `.data` that brings in another tensor's values."""
        name, provenances = callee.short_name.removeprefix("_foreach_"), self.provenances
        targets = tensors[:1] if name == "data=" else written
        if not targets or len(tensors) <= len(targets):
            return
        is_assignment = name in ("data=", "copy_", "__setitem__")
        for bit in filter(None, map(provenances.parameter_behind, targets)):
            source = provenances.of(tensors[-1])
            is_computed = is_assignment and tensors[-1].grad_fn is not None
            if is_computed and source.live & ~bit and self._sites.is_outside_constructors():
                line = self._sites.current().line
                provenances.assigned[bit] = provenances.cut(source, How.ASSIGNED, callee.name, line)
            # Before training, an assignment is an initialisation.
            is_update = name in _AVERAGING or (is_assignment and self.is_training)
            # One that has a gradient is being stepped by an optimiser.
            is_update &= provenances.parameters[bit.bit_length() - 1].grad is None
            if is_update and not provenances.updated_by_hand & bit:
                provenances.updated_by_hand |= bit
                self.on_update()

    def note_gradients(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """`autograd.grad` without `create_graph` returns constants."""
        provenance = joined(map(self.provenances.of, outputs))
        if provenance.live:
            line = self._sites.current().line
            provenance = self.provenances.cut(provenance, How.NO_GRAPH, "torch.autograd.grad", line)
            self.provenances.mark(gradients, provenance)

    def note_variable(self, variable: Tensor, data: object) -> None:
        """The old `Variable(tensor)` starts a new leaf."""
        computed = [tensor for tensor in tensors_in(data) if tensor.grad_fn is not None]
        provenance = joined(map(self.provenances.of, computed))
        if provenance.live:
            line = self._sites.current().line
            self.provenances.mark(
                [variable], self.provenances.cut(provenance, How.REWRAP, "Variable", line)
            )

    def _of_captured(
        self, callee: Callee, captured: Sequence[Tensor], call: Call | None
    ) -> Provenance:
        provenance = joined(map(self.provenances.of, captured))
        if not provenance.live or callee.kind is Kind.REGION or not torch.is_grad_enabled():
            return provenance
        if call is not None and callee.kind is Kind.CHECKPOINT:
            return provenance
        if call is not None and callee.is_custom:
            # It may differentiate them by itself, as a checkpoint does. Its backward will tell.
            bit = self._cut(NO_PROVENANCE, How.CAPTURED, callee, ()).cuts
            self.provenances.captures[call] = Capture(
                self.provenances.cuts[bit.bit_length() - 1], provenance.live
            )
            return provenance._replace(
                lost=provenance.lost | provenance.live, cuts=provenance.cuts | bit
            )
        how = How.CHECKPOINT if callee.kind is Kind.CHECKPOINT else How.CAPTURED
        return self._cut(provenance, how, callee, ())

    def how(self, callee: Callee, result: Tensor) -> How:
        """Why the result of an op on a tensor in the graph is outside it."""
        name = callee.short_name
        if not torch.is_grad_enabled():
            is_sample = self.is_sampling and not torch.is_inference_mode_enabled()
            return How.SAMPLE if is_sample else How.NO_GRAD
        if name in ("detach", "detach_"):
            return How.DETACH
        if name == "data":
            return How.DATA
        if name in REWRAPS:
            return How.REWRAP
        # Unlike the others, a categorical distribution samples with gradients on.
        if name == "multinomial" and sampling_distribution() is not None:
            return How.SAMPLE
        if effects.is_writing_collective(callee):
            return How.COLLECTIVE
        return How.NO_DERIVATIVE if is_inexact(result) else How.DISCRETE

    def cut_here(self, how: How, callee: Callee) -> Cut:
        """The cut that the running op makes."""
        bit = self._cut(NO_PROVENANCE, how, callee, ()).cuts
        cut = self.provenances.cuts[bit.bit_length() - 1]
        cut.has_rsample = how is How.SAMPLE and self._has_rsample
        return cut

    def _cut(
        self, provenance: Provenance, how: How, callee: Callee, tensors: Sequence[Tensor]
    ) -> Provenance:
        is_placed = (
            how is How.NO_GRAD and self.disabled_at and not torch.is_inference_mode_enabled()
        )
        line = self.disabled_at if is_placed else self._sites.current().line
        is_own_doing = callee.is_custom and how in (How.NO_DERIVATIVE, How.CAPTURED)
        culprit = callee.definition if is_own_doing else None
        provenance = self.provenances.cut(provenance, how, callee.name, line, culprit)
        if how is not How.NO_GRAD and tensors and (owner := ownership.owner_of(tensors[0].grad_fn)):
            owner.call.cuts_of_outputs |= provenance.last_cuts
        return provenance

    def _escape(self, callee: Callee, tensors: Sequence[Tensor], provenance: Provenance) -> None:
        if provenance == NO_PROVENANCE or (line := self._sites.current().line) is None:
            return
        if provenance.live:
            how = How.ESCAPE if torch.is_grad_enabled() else How.NO_GRAD
            provenance = self._cut(provenance, how, callee, tensors)
        key = (line, callee.name)
        self.provenances.escapes[key] = joined(
            [self.provenances.escapes.get(key, NO_PROVENANCE), provenance]
        )

    def note_parameter(self, parameter: Parameter, data: object) -> None:
        site, rewraps = self._sites.current(), NO_PROVENANCE
        # Outside a forward, a parameter made from others is a copy or an initialisation.
        for tensor in tensors_in(data):
            is_computed = tensor.grad_fn is not None and self._sites.is_outside_constructors()
            if is_computed or (site.module and not isinstance(tensor, Parameter)):
                rewraps = self.provenances.of(tensor)
        self.provenances.note_parameter(parameter, rewraps, site.line)
