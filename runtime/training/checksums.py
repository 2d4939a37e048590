"""Sums up tensors for the comparison of ranks, with one synchronisation for each device."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.results.checksums import Checksum
from gradlint.runtime.record.memory import storage_of

_STRIDES = (1, 2, 3, 7)
_WORDS = {1: torch.int8, 2: torch.int16}


def sums_of(tensor: Tensor | None) -> Tensor | None:
    """Left on its device, for `read_checksums`."""
    if (flat := _flat(tensor)) is None or flat.itemsize == 1:
        return None
    wide = torch.promote_types(flat.dtype, torch.float32)
    sums = [flat[::stride].sum(dtype=wide) for stride in _STRIDES]
    return torch.stack([torch.linalg.vector_norm(flat, dtype=wide), *sums]).float()


def read_checksums(sums: Sequence[Tensor | None]) -> list[Checksum | None]:
    return [row and Checksum(row[0], tuple(row[1:])) for row in _read(sums)]


def digests_of(tensors: Sequence[Tensor]) -> list[Hashable]:
    """A digest of each tensor's bits, so that the smallest update shows. The sums wrap around."""
    rows = _read([*map(_bit_sums, tensors)])
    return [row and (tuple(t.shape), *row) for t, row in zip(tensors, rows, strict=True)]


def are_uniform(tensors: Sequence[Tensor]) -> list[bool]:
    flats = map(_flat, tensors)
    rows = _read([None if each is None else torch.stack(each.aminmax()).float() for each in flats])
    return [row is not None and row[0] == row[1] for row in rows]


def _bit_sums(tensor: Tensor) -> Tensor | None:
    if (flat := _flat(tensor)) is None:
        return None
    words = flat.contiguous().view(_WORDS.get(flat.itemsize, torch.int32))
    return torch.stack([words[::stride].sum(dtype=words.dtype) for stride in _STRIDES]).int()


def _flat(tensor: Tensor | None) -> Tensor | None:
    storage = None if tensor is None else storage_of(tensor)
    if tensor is None or storage is None or not (storage.nbytes() and tensor.numel()):
        return None
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values.reshape(-1)


def _read(rows: Sequence[Tensor | None]) -> list[Any]:
    found: list[Any] = [None] * len(rows)
    groups: dict[torch.device, dict[int, Tensor]] = collections.defaultdict(dict)
    for position, row in enumerate(rows):
        if row is not None:
            groups[row.device][position] = row
    for group in groups.values():
        for position, values in zip(group, torch.stack([*group.values()]).tolist(), strict=True):
            found[position] = values
    return found
