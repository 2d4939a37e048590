"""Reads the sizes of many tensors with one synchronisation for each device."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.runtime.record.memory import storage_of


def norms_of(tensors: Sequence[Tensor | None]) -> list[float | None]:
    """Zero for None, and None where reading could run foreign code, as for a sharded tensor."""
    found: list[float | None] = [0.0 if each is None else None for each in tensors]
    groups: dict[torch.device, dict[int, Tensor]] = collections.defaultdict(dict)
    for position, tensor in enumerate(tensors):
        if tensor is not None and tensor.layout == torch.sparse_coo:
            tensor = tensor.detach().coalesce().values()
        storage = None if tensor is None else storage_of(tensor)
        if tensor is not None and storage is not None and storage.nbytes() and tensor.itemsize > 1:
            groups[tensor.device][position] = tensor.detach()
    for group in groups.values():
        sizes = [_norm(each) for each in group.values()]
        for position, size in zip(group, torch.stack(sizes).tolist(), strict=True):
            found[position] = size
    return found


def _norm(tensor: Tensor) -> Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    size: Tensor = torch.linalg.vector_norm(tensor, dtype=wide)
    return size.float()
