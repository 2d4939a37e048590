"""What each kind of call does to the lineage of its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradlint.runtime import internals
from gradlint.runtime.record import ownership
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.lineage import NO_LINEAGE, UNOWNED_KEY, How, Lineage, Lineages, joined
from gradlint.runtime.sites import Line, SiteFinder
from gradlint.runtime.trees import tensors_in

_ESCAPES = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__int__"})
_REWRAPS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_FLAT = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"})
_FILLS = frozenset({"zero_", "fill_", "normal_", "uniform_"})
_READ_FIRST_ONLY = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})


def _lineage_of_node(node: Node) -> Lineage | None:
    if internals.is_accumulator(node):
        return None
    owner = ownership.owner_of(node)
    # A gradient depends on all that its incoming gradient did, so those nodes are walked.
    if owner is not None and not owner.is_second_order:
        return owner.call.lineage
    lineage: Lineage | None = internals.metadata_of(node).get(UNOWNED_KEY)
    return lineage


class Cutter:
    def __init__(self, sites: SiteFinder) -> None:
        self.lineages = Lineages(_lineage_of_node)
        self.disabled_at: Line | None = None
        """The `with` or decorator that last turned gradients off."""
        self.is_training = False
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
        lineage = joined(read)
        if captured:
            lineage = joined([lineage, self._of_captured(callee, captured, call is not None)])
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
        if callee.short_name.endswith("_") and tensors and call is None:
            self._note_update(tensors[0], read[:1])
        if outside and lineage.live:
            lineage = self._cut(lineage, self._how(callee, outside[0]), callee, tensors)
        if outside and (
            lineage.lost or callee.short_name in _FILLS or callee.short_name == "copy_"
        ):
            self.lineages.mark(outside, lineage)

    def _note_update(self, target: Tensor, first: Sequence[Lineage]) -> None:
        """An in-place change to a parameter or its `.data`, once training is under way."""
        if self.is_training and first:
            is_parameter = isinstance(target, torch.nn.Parameter)
            mask = first[0].live if is_parameter else first[0].lost
            self.lineages.updated_by_hand |= mask if mask.bit_count() == 1 else 0

    def _of_captured(self, callee: Callee, captured: Sequence[Tensor], made_nodes: bool) -> Lineage:
        lineage = joined(map(self.lineages.of, captured))
        if not lineage.live or callee.kind is Kind.REGION or not torch.is_grad_enabled():
            return lineage
        # A Function that takes code differentiates it by itself, in backward.
        if made_nodes and (callee.kind is Kind.CHECKPOINT or "checkpoint" in callee.name.lower()):
            return lineage
        how = How.CHECKPOINT if callee.kind is Kind.CHECKPOINT else How.CAPTURED
        return self.lineages.cut(lineage, how, callee.name, self._sites.current().line)

    @staticmethod
    def _how(callee: Callee, result: Tensor) -> How:
        name = callee.short_name
        if not torch.is_grad_enabled():
            return How.NO_GRAD
        if name in ("detach", "detach_"):
            return How.DETACH
        if name == "data":
            return How.DATA
        if name in _REWRAPS:
            return How.REWRAP
        is_continuous = result.is_floating_point() or result.is_complex()
        return How.NO_DERIVATIVE if is_continuous else How.DISCRETE

    def _cut(
        self, lineage: Lineage, how: How, callee: Callee, tensors: Sequence[Tensor]
    ) -> Lineage:
        is_placed = (
            how is How.NO_GRAD and self.disabled_at and not torch.is_inference_mode_enabled()
        )
        line = self.disabled_at if is_placed else self._sites.current().line
        lineage = self.lineages.cut(lineage, how, callee.name, line)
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
