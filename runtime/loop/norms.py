"""Reads the sizes of many tensors with one synchronisation for each device."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.runtime.numerics import readings
from gradlint.runtime.record.memory import storage_of


class Norms:
    """Taken now, and left on the device until they are needed.

    Zero for None, and None where reading could run foreign code, as for a sharded tensor.
    """

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._values: list[float | None] = [0.0 if each is None else None for each in tensors]
        groups: dict[torch.device, dict[int, Tensor]] = collections.defaultdict(dict)
        for position, tensor in enumerate(tensors):
            if tensor is not None and tensor.layout == torch.sparse_coo:
                tensor = tensor.detach().coalesce().values()
            storage = None if tensor is None else storage_of(tensor)
            is_there = storage is not None and storage.nbytes()
            if tensor is not None and is_there and tensor.itemsize > 1:
                groups[tensor.device][position] = _norm(tensor.detach())
        self._unread = [([*group], torch.stack([*group.values()])) for group in groups.values()]

    def read(self, *others: Norms) -> list[float | None]:
        """`others` are fetched by the same read, so that theirs will cost nothing."""
        unread = [(norms, *part) for norms in (self, *others) for part in norms._unread]
        vectors = readings.read([vector for *_, vector in unread])
        for (norms, positions, _), values in zip(unread, vectors, strict=True):
            norms._unread = []
            for position, value in zip(positions, values, strict=True):
                norms._values[position] = value
        return self._values


def norms_of(tensors: Sequence[Tensor | None]) -> list[float | None]:
    return Norms(tensors).read()


def _norm(tensor: Tensor) -> Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    size: Tensor = torch.linalg.vector_norm(tensor, dtype=wide)
    return size.float()
