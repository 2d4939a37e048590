"""Brings numbers from the device in batches, since every read waits for all its queued work."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")

Read = Callable[[Sequence[Tensor]], list[list[float]]]
Task = Generator[Sequence[Tensor], list[list[float]], _Result]
"""Yields short vectors and is sent their values. While it waits, it must hold no large tensor."""


def read(vectors: Sequence[Tensor]) -> list[list[float]]:
    """With one read for each device."""
    found: list[list[float]] = [[] for _ in vectors]
    by_device: dict[torch.device, list[int]] = collections.defaultdict(list)
    for position, vector in enumerate(vectors):
        by_device[vector.device].append(position)
    for positions in by_device.values():
        values, start = torch.cat([vectors[position] for position in positions]).tolist(), 0
        for position in positions:
            end = start + vectors[position].numel()
            found[position], start = values[start:end], end
    return found


def packed(scalars: Sequence[Tensor]) -> Tensor:
    """As one vector. A call may mix a scalar on the CPU with tensors on a device."""
    if not scalars:
        return torch.empty(0, device="cpu")
    away = [each for each in scalars if not each.is_cpu]
    is_mixed = 0 < len(away) < len(scalars)
    return torch.stack([each.to(away[0].device) for each in scalars] if is_mixed else [*scalars])


def run_together(tasks: Mapping[_Key, Task[_Result]]) -> dict[_Key, _Result]:
    """Each task runs until it needs a value, and then all are answered by one read."""
    results: dict[_Key, _Result] = {}
    answers: dict[_Key, list[list[float]] | None] = dict.fromkeys(tasks)
    while answers:
        asked = {}
        for key, answer in answers.items():
            try:
                asked[key] = next(tasks[key]) if answer is None else tasks[key].send(answer)
            except StopIteration as end:
                results[key] = end.value
        values = iter(read([vector for vectors in asked.values() for vector in vectors]))
        answers = {key: [*itertools.islice(values, len(each))] for key, each in asked.items()}
    return results


def run_alone(task: Task[_Result]) -> _Result:
    return run_together({None: task})[None]
