"""Makes the record of one call: its inputs before it runs, its outputs and nodes after."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.record import cudnn, ownership
from gradlint.runtime.record.autocast import Autocast
from gradlint.runtime.record.call import Call, Input, Slot
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.memory import Memory, Snapshot, StorageWrite, address_of, storage_of
from gradlint.runtime.record.objects import ObjectState
from gradlint.runtime.record.random_state import RandomState
from gradlint.runtime.record.shards import Piece, snapshot_inside
from gradlint.runtime.record.skip_reasons import (
    COMMUNICATES,
    CUDA_GRAPH,
    CUDNN_DROPOUT,
    JOINT,
    SHARDED,
)
from gradlint.runtime.sites import NOWHERE, Site

_MOST_VARIED = 16
_MAX_CAPTURED = 4096
_LARGEST_SHARED = 1 << 20


class Recording:
    def __init__(
        self,
        memory: Memory,
        callee: Callee,
        site: Site,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        written: Sequence[Tensor] = (),
    ) -> None:
        self._memory = memory
        self._callee = callee
        self._written = written
        self.tensors: list[Tensor] = []
        """The program's own tensors, in the order of the call's inputs."""
        self._inputs: list[Input] = []
        self._indices: dict[int, int] = {}
        self._edges: dict[ownership.Edge, int] = {}
        self._skip_reason: str | None = None
        args, kwargs = replace_leaves((tuple(args), dict(kwargs)), Tensor, self._slot)
        if callee.is_third_party and len(self.tensors) <= _MOST_VARIED:
            unbounded = ownership.unbounded_among(self.tensors)
            for item, is_unbounded in zip(self._inputs, unbounded, strict=True):
                item.is_unbounded = is_unbounded
        devices = {tensor.device for tensor in self.tensors if not tensor.is_meta}
        generators = [v for v in (*args, *kwargs.values()) if isinstance(v, torch.Generator)]
        objects = None
        if callee.drives_other_ranks:
            self._skip_reason = COMMUNICATES
        elif callee.name.startswith("_c10d_functional") and not internals.is_wait(callee.run):
            self._skip_reason = self._skip_reason or JOINT
        elif callee.may_launch_cuda_graph:
            self._skip_reason = CUDA_GRAPH
        elif cudnn.note_dropout(callee, args, self.tensors):
            self._skip_reason = CUDNN_DROPOUT
        elif callee.runs_foreign_code and not callee.is_pure:
            objects = ObjectState([callee.definition or callee.run, *args, *kwargs.values()])
            generators = objects.generators
        random = RandomState.capture(devices, generators, beyond_torch=objects is not None)
        autocast = Autocast.capture(devices)
        self.call = Call(callee, site, tuple(args), dict(kwargs), self._inputs, random, autocast)
        self.call.objects, self.call.skip_reason = objects, self._skip_reason
        self.call.saves_through_hooks = internals.saved_tensor_hooks() is not None
        if self._skip_reason is None and (callee.is_custom or callee.kind is Kind.REGION):
            self._expose(self.tensors)
        elif self._skip_reason is None:
            self._guard_shared_memory()
        self.first_node = internals.next_sequence_number()
        self._started = time.perf_counter()

    def _slot(self, tensor: Tensor) -> Slot:
        if not any(tensor is target for target in self._written):
            return Slot(self._index(tensor))
        base = internals.base_of(tensor)
        index = self._index(tensor if base is None else base)
        self._inputs[index].written = True
        if base is None:
            return Slot(index)
        ownership.note_write_to_view(base)
        if base.dtype != tensor.dtype:
            self._skip_reason = (
                "it writes to a view of another dtype; write to a copy to have it checked"
            )
        offset = int(tensor.storage_offset() - base.storage_offset())
        return Slot(index, (tuple(tensor.shape), tensor.stride(), offset))

    def _index(self, tensor: Tensor) -> int:
        if id(tensor) not in self._indices:
            self._indices[id(tensor)] = len(self._inputs)
            if tensor.requires_grad:
                self._edges[ownership.edge_of(tensor)] = len(self._inputs)
            self.tensors.append(tensor)
            self._memory.note_read(tensor)
            self._inputs.append(describe_input(tensor, self._snapshot(tensor)))
            if self._callee.runs_foreign_code:
                self._inputs[-1].address = address_of(tensor)
            if self._callee.is_custom or self._callee.is_collective:
                self._inputs[-1].is_weight = ownership.is_made_of_leaves(tensor)
        return self._indices[id(tensor)]

    def _snapshot(self, tensor: Tensor) -> Snapshot:
        if internals.is_ordinary(tensor):
            return self._memory.snapshot(tensor)
        if (inside := snapshot_inside(self._memory, tensor)) is not None:
            self._skip_reason = self._skip_reason or (
                SHARDED if isinstance(inside, Piece) else None
            )
            return inside
        self._skip_reason = f"{type(tensor).__name__} values cannot be copied; use plain tensors"
        return Snapshot(torch.empty(0, dtype=tensor.dtype, device="meta"), None)

    def _expose(self, tensors: Sequence[Tensor]) -> None:
        """Native code writes without telling, so what it can reach is copied beforehand."""
        write = StorageWrite(self.call.site, self._callee.name, certain=False, inside=self._callee)
        for tensor in tensors:
            storage = storage_of(tensor)
            if storage is not None and not isinstance(tensor, torch.nn.Parameter):
                self._memory.before_write(storage, lambda: write)

    def _guard_shared_memory(self) -> None:
        """NumPy may refill the array behind a constant input without torch knowing."""
        for tensor in self.tensors:
            storage = None if tensor.requires_grad else storage_of(tensor)
            if storage is None or storage.resizable() or isinstance(tensor, torch.nn.Parameter):
                continue
            if storage.nbytes() <= _LARGEST_SHARED:
                self._memory.before_write(
                    storage, lambda: StorageWrite(self.call.site, "its NumPy array", certain=False)
                )

    def add_captured(self, tensor: Tensor) -> None:
        """Note a tensor that a region reads without being passed it, such as a weight."""
        is_older = not ownership.is_new(tensor.grad_fn, self.first_node)
        if is_older and id(tensor) not in self._indices and len(self._inputs) < _MAX_CAPTURED:
            self._inputs[self._index(tensor)].is_argument = False

    def finish(self, result: object) -> Call | None:
        """The call, or None if it made no node."""
        call = self.call
        call.seconds = time.perf_counter() - self._started
        written = [t for t, item in zip(self.tensors, self._inputs, strict=False) if item.written]
        outputs: dict[ownership.Edge, Tensor] = {}
        for position, tensor in enumerate([*tensors_in(result), *written]):
            is_written_view = internals.base_of(tensor) is not None and any(
                tensor is target for target in self._written
            )
            if tensor.requires_grad and not is_written_view:
                edge = ownership.edge_of(tensor)
                if ownership.is_new(tensor.grad_fn, self.first_node) and edge not in outputs:
                    outputs[edge] = tensor
                    call.output_positions.append(position)
        if not outputs:
            return None
        call.outputs = [self._snapshot(tensor) for tensor in outputs.values()]
        call.skip_reason = self._skip_reason or call.skip_reason
        ownership.claim(call, self._edges, list(outputs), self.first_node)
        if self._callee.is_custom and call.skip_reason is None:
            self._expose(list(outputs.values()))
            self._inspect_context(list(outputs.values()))
        return call

    def _inspect_context(self, outputs: Sequence[Tensor]) -> None:
        context: Any = outputs[0].grad_fn
        call, generated = self.call, internals.function_of(context)
        if call.callee.kind is Kind.OPERATOR and generated is not None:
            formula = internals.registered_backward(generated)
            call.callee = dataclasses.replace(call.callee, definition=formula)
        storages = [storage_of(tensor) for tensor in self.tensors]
        for name, value in getattr(context, "__dict__", {}).items():
            if isinstance(value, (bool, str)):
                call.path.add((name, value))
            if any(tensor is output for tensor in tensors_in(value) for output in outputs):
                call.output_on_ctx = name
            kept = {id(storage_of(tensor)) for tensor in tensors_in(value)} - {id(None)}
            call.kept_on_ctx |= {i: name for i, other in enumerate(storages) if id(other) in kept}


def describe_input(tensor: Tensor, snapshot: Snapshot) -> Input:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return Input(snapshot, tensor.requires_grad, tensor.is_leaf, is_parameter)


def adopt_stale_view(memory: Memory, view: Tensor, site: Callable[[], Site]) -> Call | None:
    """Record the node that torch makes, unasked, for a view whose base was written to."""
    base, node = internals.base_of(view), view.grad_fn
    if base is None or node is None or base.dtype != view.dtype or ownership.owner_of(node):
        return None
    if node.name() != "AsStridedBackward0" or node.next_functions[0][0] is not base.grad_fn:
        return None
    geometry = (view.shape, view.stride(), view.storage_offset())
    recording = Recording(memory, _AS_STRIDED, site(), (base, *geometry), {})
    recording.first_node = internals.sequence_number(node)
    return recording.finish(view)


_AS_STRIDED = Callee("Tensor.as_strided", Kind.BUILTIN, Tensor.as_strided)


def record_alone(callee: Callee, args: Sequence[Any]) -> Call | None:
    """Make one call with no tracer. None if it adds nothing to the graph."""
    recording = Recording(Memory(), callee, NOWHERE, args, {})
    with torch.enable_grad():
        return recording.finish(callee.run(*args))
