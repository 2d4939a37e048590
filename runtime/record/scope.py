"""Inside an opaque call: single ops are not recorded, but the tensors that they reach are."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.memory import Memory, address_of, storage_of
from gradlint.runtime.record.recording import Recording, describe_input

_MAX_INPUTS = 4096


class OpaqueCall:
    """Adds to a call's inputs the tensors that it reads from objects, closures and globals.

    A replay gets private copies of those, so that it sees what the call saw and changes nothing.
    """

    def __init__(self, memory: Memory, call: Call | None, recording: Recording | None) -> None:
        self.call = call
        self.parameters: dict[int, Tensor] = {}
        """Every parameter that was read inside, by id."""
        self._memory = memory
        self._recording = recording
        self._made_inside: weakref.WeakSet[torch.UntypedStorage] | None = None

    def saw_call(self, op: Callee, tensors: Sequence[Tensor]) -> None:
        call = self.call
        self.parameters |= {id(t): t for t in tensors if isinstance(t, torch.nn.Parameter)}
        if call is None or call.objects is None or len(call.inputs) >= _MAX_INPUTS:
            return
        if self._recording is not None:
            call.path.add(op.name)
        known = {item.address for item in call.inputs}
        for tensor in tensors:
            address = address_of(tensor)
            if address is None or address in known:
                continue
            if self._made_inside is not None and tensor.untyped_storage() in self._made_inside:
                continue
            known.add(address)
            if self._recording is not None and call.callee.kind is Kind.REGION:
                self._recording.add_captured(tensor)
            else:
                item = describe_input(tensor, self._memory.snapshot(tensor))
                item.address, item.is_argument = address, False
                call.inputs.append(item)

    def saw_result(self, result: object, arguments: Sequence[Tensor]) -> None:
        if self.call is None or self.call.objects is None:
            return
        if self._made_inside is None:
            self._made_inside = weakref.WeakSet()
        given = [storage_of(tensor) for tensor in arguments]
        results = tensors_in(result)
        halves = {tensor.dtype for tensor in results} & {torch.float16, torch.bfloat16}
        if halves and self.call.callee.is_custom:
            self.call.inner_dtypes = halves | (self.call.inner_dtypes or set())
        for storage in map(storage_of, results):
            if storage is not None and not any(storage is other for other in given):
                self._made_inside.add(storage)
