"""Moves a call to the CPU, from a device that is full, or has no float64, such as MPS."""

from __future__ import annotations

import dataclasses
import functools

import torch
from torch import Tensor

from gradlint.runtime.internals.trees import replace_leaves
from gradlint.runtime.record import memory_budget
from gradlint.runtime.record.autocast import Autocast
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import Snapshot, StorageWrite
from gradlint.runtime.record.random_state import CPU
from gradlint.runtime.replay.layout import laid_out

_BYTES_PER_ELEMENT = 48
"""A replay has about six float64 copies of a tensor at a time."""
_LEAST_ASKED_FOR = 1 << 27


@functools.cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def device_to_leave(call: Call) -> torch.device | None:
    devices = {output.like.device for output in call.outputs}
    return next((device for device in devices if not has_float64(device)), None)


def accelerator_of(call: Call) -> torch.device | None:
    return next((each.like.device for each in call.outputs if not each.like.is_cpu), None)


def require_room_to_replay(call: Call) -> None:
    """An accelerator raises when it is full, but the host kills the process."""
    size = _BYTES_PER_ELEMENT * call.size
    is_doubtful = size > _LEAST_ASKED_FOR and accelerator_of(call) is None
    if is_doubtful and size > memory_budget.free_and_total(CPU)[0]:
        raise MemoryError


class _OnCpu(Snapshot):
    def __init__(self, source: Snapshot) -> None:
        values: Tensor = source.value_anywhere().to(CPU, copy=True)
        if values.layout == torch.strided:
            like = torch.empty_strided(values.shape, source.like.stride(), device=CPU)
            values = laid_out(values, like)
        super().__init__(values, None)
        self._source = source

    def later_writes(self) -> list[StorageWrite]:
        return self._source.later_writes()

    def was_read_after_a_write(self) -> bool:
        return self._source.was_read_after_a_write()

    def is_overwritten(self) -> bool:
        return self._source.is_overwritten()


def on_cpu(
    call: Call, flow: ObservedGradients | None, device: torch.device
) -> tuple[Call, ObservedGradients | None]:
    names = (device.type, str(device))
    arguments = replace_leaves((call.args, call.kwargs), torch.device, lambda _: CPU)
    args, kwargs = replace_leaves(arguments, str, lambda text: "cpu" if text in names else text)
    moved = dataclasses.replace(
        call,
        args=args,
        kwargs=kwargs,
        inputs=[dataclasses.replace(item, snapshot=_OnCpu(item.snapshot)) for item in call.inputs],
        outputs=[_OnCpu(output) for output in call.outputs],
        autocast=Autocast({"cpu": call.autocast.dtypes.get(device.type)}),
    )
    if flow is None:
        return moved, None
    return moved, dataclasses.replace(
        flow,
        incoming={index: _OnCpu(each) for index, each in flow.incoming.items()},
        internal={index: [*map(_OnCpu, parts)] for index, parts in flow.internal.items()},
        outgoing={index: [*map(_OnCpu, parts)] for index, parts in flow.outgoing.items()},
    )
