"""Reads the sizes of many tensors with one synchronisation for each device."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.numerics import readings
from gradlint.runtime.numerics.vectors import in_memory
from gradlint.runtime.record.memory import storage_of

_PIECE = 2**20
_BUFFER = 2**18
_SMALL = 2**12
"""On the CPU, a tensor of at most this many elements is not worth the buffer."""


class Norms:
    """Taken now, and left on the device until they are needed.

    Zero for None, and None where reading could run foreign code, as for a sharded tensor.
    """

    def __init__(self, tensors: Sequence[Tensor | None], *, is_wide: bool = False) -> None:
        """`is_wide`: no square overflows or underflows, whatever the dtype."""
        self._values: list[float | None] = [0.0 if each is None else None for each in tensors]
        groups: dict[torch.device, dict[int, Tensor]] = collections.defaultdict(dict)
        for position, tensor in enumerate(tensors):
            if tensor is not None and tensor.layout == torch.sparse_coo:
                tensor = tensor.detach().coalesce().values()
            storage = None if tensor is None else storage_of(tensor)
            is_there = storage is not None and storage.nbytes()
            if tensor is not None and is_there and tensor.itemsize > 1:
                groups[tensor.device][position] = tensor.detach()
        measure = _wide_norms if is_wide else _norms
        self._unread = [([*group], measure([*group.values()])) for group in groups.values()]

    def read(self, *others: Norms) -> list[float | None]:
        """`others` are fetched by the same read, so that theirs will cost nothing."""
        read_with((), [self, *others])
        return self._values


def read_with(vectors: Sequence[Tensor], waiting: Sequence[Norms]) -> list[list[float]]:
    """The values of `vectors`. The same read fetches the norms."""
    unread = [(norms, *part) for norms in waiting for part in norms._unread]
    fetched = readings.read([*(vector for *_, vector in unread), *vectors])
    for (norms, positions, _), values in zip(unread, fetched, strict=False):
        norms._unread = []
        for position, value in zip(positions, values, strict=True):
            norms._values[position] = value
    return fetched[len(unread) :]


def norms_of(tensors: Sequence[Tensor | None]) -> list[float | None]:
    return Norms(tensors).read()


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    tensors = _condensed_on_cpu(tensors, torch.float32, lambda each: each.itemsize < 4)
    return torch.stack([_norm(each).float() for each in tensors])


def _norm(tensor: Tensor) -> Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    size: Tensor = torch.linalg.vector_norm(tensor, dtype=wide)
    return size


def _wide_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Float64 holds the square of any narrower number. Other tensors are divided by their peak."""
    is_narrow = all(t.is_floating_point() and t.itemsize <= 4 and not t.is_mps for t in tensors)
    tensors = _condensed_on_cpu(tensors, torch.float64, Tensor.is_floating_point)
    if is_narrow:
        return torch.stack(internals.norms_in_float64([*map(_condensed, tensors)]))
    return torch.stack([_scaled_norm(each) for each in tensors])


def _condensed(tensor: Tensor) -> Tensor:
    """A small tensor of the same norm. Widening makes a copy, for which a device may lack room."""
    if tensor.numel() <= _PIECE:
        return tensor
    return torch.stack(internals.norms_in_float64(tensor.reshape(-1).split(_PIECE)))


def _condensed_on_cpu(
    tensors: Sequence[Tensor], dtype: torch.dtype, needs_copy: Callable[[Tensor], bool]
) -> Sequence[Tensor]:
    """The same, through one buffer. With a copy of each, the heap would grow by their total size:
    the small results land between the freed copies, and keep glibc from reusing them."""
    chosen = [each.is_cpu and each.numel() > _SMALL and needs_copy(each) for each in tensors]
    if not any(chosen):
        return tensors
    buffer = torch.empty(_BUFFER, dtype=dtype, device="cpu")
    pairs = zip(tensors, chosen, strict=True)
    return [_norms_of_pieces(each, buffer) if is_chosen else each for each, is_chosen in pairs]


def _norms_of_pieces(tensor: Tensor, buffer: Tensor) -> Tensor:
    vector = in_memory(tensor)
    copies = (buffer[: piece.numel()].copy_(piece) for piece in vector.split(_BUFFER))
    if tensor.dtype is not buffer.dtype:
        return torch.stack([torch.linalg.vector_norm(each) for each in copies])
    limits = torch.finfo(tensor.dtype)
    peak = torch.stack(torch.aminmax(vector)).abs().max().clamp(limits.tiny, limits.max)
    return peak * torch.stack([torch.linalg.vector_norm(each.div_(peak)) for each in copies])


def _scaled_norm(tensor: Tensor) -> Tensor:
    wide = torch.float32 if tensor.is_mps else torch.float64
    if not tensor.numel():
        return tensor.new_zeros((), dtype=wide)
    peak = tensor.abs().max()
    size = peak.to(wide) * _norm(tensor / peak)
    return torch.where((peak == 0) | peak.isinf(), peak.to(wide), size)
