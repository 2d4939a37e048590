"""Variants in layout: the same values, otherwise placed in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.arguments import Arguments
from gradlint.runtime.search.vary.variant import OfLayout

_OFFSET = 64
"""In elements. It keeps the alignment that vector loads need."""


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def _channels_last(tensor: Tensor) -> Tensor:
    axis = 1 if tensor.dim() > 3 else 0
    return tensor.movedim(axis, -1).contiguous().movedim(-1, axis) if tensor.dim() > 2 else tensor


def _strided(tensor: Tensor) -> Tensor:
    """The gaps hold its own values, so that an index which is misread is still in range."""
    others = tensor.flatten().flip(0).view(tensor.shape)
    return torch.stack([tensor, others], -1).contiguous()[..., 0]


def _at_an_offset(tensor: Tensor) -> Tensor:
    values = tensor.flatten()
    before = values.flip(0).repeat(-(-_OFFSET // len(values)))[:_OFFSET]
    return torch.cat([before, values])[_OFFSET:].view(tensor.shape)


WITH_GAPS = "a strided view"
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed in memory": _transposed,
    "channels-last": _channels_last,
    WITH_GAPS: _strided,
    "at an offset in its storage": _at_an_offset,
    "contiguous": Tensor.contiguous,
}


def series(call: Call, arguments: Arguments, *, allows_gaps: bool) -> Iterator[Iterator[OfLayout]]:
    for index, tensor in arguments.tensors.items():
        if tensor.layout == torch.strided and tensor.numel() > 1:
            yield _of_tensor(call, arguments, index, allows_gaps)


def _of_tensor(
    call: Call, arguments: Arguments, index: int, allows_gaps: bool
) -> Iterator[OfLayout]:
    tensor = arguments.tensors[index]
    seen = {(tensor.stride(), bool(tensor.storage_offset()))}
    for name, lay_out in LAYOUTS.items():
        if name == WITH_GAPS and not allows_gaps:
            continue
        other = lay_out(tensor)
        if (geometry := (other.stride(), bool(other.storage_offset()))) not in seen:
            seen.add(geometry)
            change = f"`{call.input_name(index)}` {name}"
            yield OfLayout(arguments.with_tensors({index: other}), change, index, name)
