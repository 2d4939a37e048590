"""A call made once for each of a few samples near its real inputs: what `vmap` must equal."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from gradlint.runtime.domains import DOMAINS
from gradlint.runtime.numerics.closeness import is_finite
from gradlint.runtime.numerics.differentiable import Gradients
from gradlint.runtime.numerics.vectors import random_vector, real_size, unflatten
from gradlint.runtime.record.memory import same_values
from gradlint.runtime.replay.domain_constraint import SURFACES
from gradlint.runtime.replay.replay import Replay, ReplayError, Run
from gradlint.runtime.replay.transformed import BatchedRun

_SAMPLES = 3
_SPREADS = ((2**-4, None), (2**-4, 0.0), (2**-8, 0.0))
"""Distances and floors. The later ones keep signs and zeros, which may be forward's domain."""


class Loop:
    @classmethod
    def over(cls, replay: Replay, batched: Collection[int]) -> Loop | None:
        """None if there are no such samples, or forward writes to an input that they share."""
        replay = replay.within(_evident_domains(replay))
        for spread in _SPREADS:
            with contextlib.suppress(ReplayError):
                loop = cls(replay, batched, *spread)
                if all(map(is_finite, loop.results)) or not is_finite(replay.centre()):
                    return None if loop._writes_to_shared else loop
        return None

    def __init__(
        self, replay: Replay, batched: Collection[int], distance: float, floor: float | None
    ) -> None:
        self._replay, self._batched = replay, batched
        drawn = [
            replay.moved({i: replay.direction(i, seed, floor) for i in replay.points}, distance)
            for seed in range(80, 80 + _SAMPLES)
        ]
        self._samples = [drawn[0] | {i: each[i] for i in batched if i in each} for each in drawn]
        runs = [replay.run({i: v.clone() for i, v in each.items()}) for each in self._samples]
        self._writes_to_shared = any(
            not same_values(tensor.detach(), self._given(0, index))
            for index, tensor in runs[0].inputs.items()
            if index not in batched
        )
        columns = zip(*(run.results for run in runs), strict=True)
        self.results = [_stacked([each.detach() for each in column]) for column in columns]
        outputs = [self.results[position] for position in replay.call.output_positions]
        vector = random_vector(sum(map(real_size, outputs)), outputs[0].device, seed=84)
        self._cotangents = unflatten(vector / 16, outputs)
        self.gradients: Gradients = {}
        """The gradients of the inputs that get one. A Function may have no backward at all."""
        with contextlib.suppress(ReplayError):
            self.gradients = self._gradients(runs)

    def batched(self, in_dims: Mapping[int, int]) -> BatchedRun:
        batches = {i: torch.stack([self._given(n, i) for n in range(_SAMPLES)]) for i in in_dims}
        return BatchedRun(self._replay, self._samples[0], batches, in_dims)

    def gradients_of(self, run: BatchedRun) -> Gradients:
        return self._along_domains(run.vjp([each.clone() for each in self._cotangents]))

    def _given(self, sample: int, index: int) -> Tensor:
        value = self._samples[sample].get(index, self._replay.value_of(index))
        return self._replay.retracted(index, value)

    def _gradients(self, runs: Sequence[Run]) -> Gradients:
        parts = [run.vjp([v[n].clone() for v in self._cotangents]) for n, run in enumerate(runs)]
        total: Gradients = {}
        for index in self._replay.points:
            if len(found := [g for part in parts if (g := part[index]) is not None]) == len(runs):
                stack = _stacked(found)
                total[index] = stack if index in self._batched else stack.sum(0)
        return self._along_domains(total)

    def _along_domains(self, gradients: Gradients) -> Gradients:
        points = {
            index: torch.stack([each[index] for each in self._samples])
            if index in self._batched
            else self._samples[0][index]
            for index in self._replay.constraints
        }
        return self._replay.pulled_back(gradients, points)


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ReplayError("the shape of its output depends on the values")
    return torch.stack([tensor.to_dense() for tensor in tensors])


def _evident_domains(replay: Replay) -> dict[int, list[str]]:
    """A rule may rely on the symmetry or the norm that its real input has, declared or not."""
    evident = {
        index: [name for name in SURFACES if DOMAINS[name].contains(point, 1e-5)][:1]
        for index, point in replay.points.items()
        if index not in replay.constraints and point.numel() > 1 and point.abs().std() > 0
    }
    return {index: names for index, names in evident.items() if names}
