"""Records a call that the program has not made in this form, and leaves no trace of it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.memory import Memory, address_of, storage_of
from gradlint.runtime.record.recording import Recording, describe_input
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay.isolation import guarding_operators, leaving_no_trace
from gradlint.runtime.replay.replay import ReplayError
from gradlint.runtime.replay.sandbox import Sandbox
from gradlint.runtime.sites import Site


def dry_run(
    callee: Callee, site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Call | None:
    """The arguments must be private. None if the call adds nothing to the graph."""
    memory = Memory()
    recording = Recording(memory, callee, site, args, kwargs)
    call = recording.call
    if call.skip_reason is not None or call.objects is None:
        return call
    # Forward may write to the buffers that it reaches through objects and globals.
    held = {address_of(each): each for each in tensors_in(list(call.objects.held()))}
    for tensor in recording.tensors:
        held.pop(address_of(tensor), None)
    copies: dict[object, Tensor] = {}

    def private_copy(tensor: Tensor) -> Tensor:
        with internals.unobserved():
            if (address := address_of(tensor)) is None or address not in held:
                return tensor
            if address not in copies and storage_of(tensor) is not None:
                copies[address] = tensor.detach().clone()
                item = describe_input(copies[address], memory.snapshot(tensor.detach().clone()))
                item.address, item.is_argument = address, False
                call.inputs.append(item)
            return copies.get(address, tensor)

    with leaving_no_trace(call), torch.enable_grad():
        call.random.restore()
        try:
            with guarding_operators(call), Sandbox(private_copy, None, math.inf).applied():
                result = callee.run(*args, **kwargs)
        except ReplayRefused:
            raise
        except Exception as error:
            raise ReplayError from error
    return recording.finish(result)
