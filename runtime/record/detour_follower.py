"""Decides, for each op of the program, whether it starts, extends or ends a detour."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.detach_tracker import (
    ESCAPES,
    ONE_FOR_EACH,
    REWRAPS,
    DetachTracker,
    is_outside,
    read_by,
)
from gradlint.runtime.record.detours import Detours, Trail, Trait
from gradlint.runtime.record.memory import Snapshot
from gradlint.runtime.record.provenance import How
from gradlint.runtime.record.recording import Recording
from gradlint.runtime.sites import SiteFinder

_ACCUMULATING = frozenset({"add", "iadd", "lerp", "copy", "addcmul", "index_add", "scatter_add"})


class FinishedOp(NamedTuple):
    callee: Callee
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    tensors: Sequence[Tensor]
    written: Sequence[Tensor]
    result: object


class DetourFollower:
    def __init__(
        self, tracker: DetachTracker, sites: SiteFinder, snapshot: Callable[[Tensor], Snapshot]
    ) -> None:
        self.detours = Detours()
        self._tracker, self._sites, self._snapshot = tracker, sites, snapshot

    def before(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.detours.awaits_return else ():
            if self.detours.is_from_array(tensor):
                self.detours.note_return(tensor, self._sites.current().line)

    def wants_record(self, callee: Callee, tensors: Sequence[Tensor]) -> bool:
        """Whether an op that adds nothing to the graph must be recorded all the same."""
        is_plain = callee.kind is Kind.BUILTIN and not internals.transforms_active()
        return is_plain and self.detours.wants_record(read_by(callee, tensors))

    def after(self, op: FinishedOp, recording: Recording | None) -> None:
        """Follows an op that has added nothing to the graph. `recording` is its record, if any."""
        name, read = op.callee.short_name, read_by(op.callee, op.tensors)
        if internals.transforms_active() or name in ONE_FOR_EACH:
            return
        if name in ESCAPES:
            self._escape(op)
            return
        if name in REWRAPS and not read and self.detours.awaits_return:
            for tensor in filter(Tensor.is_floating_point, tensors_in(op.result)):
                self.detours.note_return(tensor, self._sites.current().line)
            return
        trails = {id(each): trail for each in read if (trail := self.detours.trail_of(each))}
        live = [each for each in read if id(each) not in trails and self._is_cut(op, each)]
        if not (trails or live) or not (results := self._results_of(op)):
            return
        for tensor in live:
            how = self._how(op, tensor)
            cut, parameters = (
                self._tracker.cut_here(how, op.callee),
                self._tracker.provenances.of(tensor).live,
            )
            if trail := self.detours.begin(cut, tensor, parameters):
                trails[id(tensor)] = trail
        if not trails:
            return
        record = None
        if recording is not None and all(map(internals.is_ordinary, results.values())):
            call, record = recording.call, (recording.call, recording.tensors)
            call.outputs, call.output_positions = (
                [*map(self._snapshot, results.values())],
                [*results],
            )
        traits = Trait.STATE if self._mixes_in_state(op, read, trails) else Trait.NONE
        name, made = op.callee.bare_name, [*results.values()]
        self.detours.extend(name, op.args, op.kwargs, trails, made, traits, record)

    @staticmethod
    def _is_cut(op: FinishedOp, tensor: Tensor) -> bool:
        """A leaf's values are followed only past an explicit cut, and not through every update."""
        is_explicit = (
            op.callee.short_name in ("data", "detach") or op.callee.kind is Kind.CHECKPOINT
        )
        is_leaf_cut = is_explicit and tensor.requires_grad and torch.is_grad_enabled()
        return tensor.grad_fn is not None or is_leaf_cut

    @staticmethod
    def _results_of(op: FinishedOp) -> dict[int, Tensor]:
        """By position, as a replay counts them. A write to a view changes its base."""
        bases = {id(t): base for t in op.written if (base := internals.base_of(t)) is not None}
        every = [*tensors_in(op.result), *(bases.get(id(each), each) for each in op.written)]
        results: dict[int, Tensor] = {}
        for position, tensor in enumerate(every):
            is_new = id(tensor) not in bases and all(tensor is not r for r in results.values())
            is_value = tensor.is_floating_point() and not isinstance(tensor, Parameter)
            if is_new and is_value and is_outside(op.callee, tensor):
                results[position] = tensor
        return results

    def _how(self, op: FinishedOp, tensor: Tensor) -> How:
        is_container = op.callee.kind is Kind.CHECKPOINT and isinstance(op.result, (list, dict))
        if is_container and torch.is_grad_enabled():
            return How.CONTAINER
        return self._tracker.how(op.callee, tensor)

    def _mixes_in_state(
        self, op: FinishedOp, read: Sequence[Tensor], trails: Mapping[int, Trail]
    ) -> bool:
        if op.callee.bare_name in _ACCUMULATING and any(id(t) not in trails for t in op.written):
            return True
        others = (each for each in read if id(each) not in trails and not each.requires_grad)
        provenances = self._tracker.provenances
        return any(each.is_floating_point() and provenances.of(each).lost for each in others)

    def _escape(self, op: FinishedOp) -> None:
        tensor = op.tensors[0]
        trail = self.detours.trail_of(tensor)
        # `numpy` demands a `detach` first, so only one before `item` states an intent.
        is_open = tensor.grad_fn is not None or (
            trail is not None and not isinstance(op.result, float)
        )
        if is_open and torch.is_grad_enabled() and not isinstance(op.result, int):
            cut = self._tracker.cut_here(How.ESCAPE, op.callee)
            parameters = self._tracker.provenances.of(tensor).live
            if trail := trail or self.detours.begin(cut, tensor, parameters):
                self.detours.escape(cut, trail, op.result)
