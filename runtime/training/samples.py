"""A few elements of many tensors, copied now and read from the device later, all at once."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.training.norms import Norms, read_with

Sample = tuple[float, ...]
"""Evenly spaced elements of a tensor. Empty if it is absent, sparse, sharded or complex."""

_ELEMENTS = 64


class Samples:
    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._values: list[Sample] = [()] * len(tensors)
        parts: dict[torch.device, dict[int, Tensor]] = collections.defaultdict(dict)
        for position, tensor in enumerate(tensors):
            if tensor is not None and is_readable(tensor):
                parts[tensor.device][position] = _spread(tensor.detach())
        self._unread = [
            ({position: len(part) for position, part in each.items()}, torch.cat([*each.values()]))
            for each in parts.values()
        ]

    def read(self) -> list[Sample]:
        read_samples([self])
        return self._values


def read_samples(samples: Sequence[Samples], norms: Sequence[Norms] = ()) -> None:
    """Fetches all of them with one read for each device."""
    unread = [(each, *part) for each in samples for part in each._unread]
    fetched = read_with([vector for *_, vector in unread], norms)
    for (each, lengths, _), values in zip(unread, map(iter, fetched), strict=True):
        each._unread = []
        for position, length in lengths.items():
            each._values[position] = tuple(itertools.islice(values, length))


def is_readable(tensor: Tensor) -> bool:
    """Whether a tensor is dense, of a real floating dtype, and in memory right now."""
    storage = storage_of(tensor)
    is_there = storage is not None and storage.nbytes() > 0
    return is_there and tensor.is_floating_point() and tensor.itemsize > 1


def _spread(tensor: Tensor) -> Tensor:
    # An odd stride seldom stays in one column of a matrix.
    stride = (tensor.numel() // _ELEMENTS) | 1
    if tensor.is_contiguous():
        return tensor.view(-1)[::stride]
    return tensor.take(torch.arange(0, tensor.numel(), stride, device=tensor.device))
