"""Several recorded calls, replayed as the one function that they make together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradlint.runtime.numerics.differentiable import Differentiable, Gradients, Points
from gradlint.runtime.numerics.vectors import flatten, real_size, unflatten
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.replay import Replay, Run

Port = tuple[Call, int]
"""One of a call's inputs, or one of its outputs."""


class Chain(Differentiable):
    def __init__(
        self, replays: Sequence[Replay], feeds: Mapping[Port, Port], outputs: Sequence[Port]
    ) -> None:
        """`replays` are in forward's order. `feeds` has the output that each inner input is."""
        super().__init__()
        self._replays, self._feeds, self._outputs = replays, feeds, outputs
        self.precision = max((r.precision for r in replays), key=lambda d: torch.finfo(d).eps)
        free = [(r, i) for r in replays for i in r.points if (r.call, i) not in feeds]
        self._numbers = {(replay.call, index): n for n, (replay, index) in enumerate(free)}
        self.points = {n: replay.points[index] for n, (replay, index) in enumerate(free)}

    def _run(self, moved: Points) -> dict[Call, Run]:
        points, runs = {**self.points, **moved}, dict[Call, Run]()
        for replay in self._replays:
            inputs = {}
            for index, point in replay.points.items():
                if (source := self._feeds.get((replay.call, index))) is None:
                    value = points[self._numbers[replay.call, index]]
                else:
                    value = runs[source[0]].outputs[source[1]].detach()
                inputs[index] = value.to(point.dtype, copy=True)
            runs[replay.call] = replay.run(inputs)
        return runs

    def values(self, moved: Points) -> Tensor:
        runs = self._run(moved)
        return flatten([runs[call].outputs[n] for call, n in self._outputs])

    def output_sizes(self) -> list[int]:
        return [real_size(call.outputs[n].like) for call, n in self._outputs]

    def vjp(self, cotangent: Tensor) -> Gradients:
        runs, gradients = self._run({}), dict[int, Tensor | None].fromkeys(self.points)
        likes = [runs[call].outputs[n] for call, n in self._outputs]
        incoming = dict(zip(self._outputs, unflatten(cotangent, likes), strict=True))
        for call, run in reversed(runs.items()):
            cotangents = [incoming.get((call, n)) for n in range(len(run.outputs))]
            for index, gradient in run.vjp(cotangents).items():
                if (source := self._feeds.get((call, index))) is None:
                    gradients[self._numbers[call, index]] = gradient
                elif gradient is not None:
                    gradient = gradient.to(runs[source[0]].outputs[source[1]].dtype)
                    incoming[source] = gradient + incoming.get(source, 0)
        return gradients

    def constrain(self, index: int, direction: Tensor) -> Tensor:
        call, own = next(port for port, number in self._numbers.items() if number == index)
        return next(r for r in self._replays if r.call is call).constrain(own, direction)
