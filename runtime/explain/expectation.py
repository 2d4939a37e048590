"""Samplers whose backward is right on average over their draws, and not for each."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.numerics.vectors import (
    in_float64,
    inner,
    random_vector,
)
from gradlint.runtime.replay.replay import Replay

_DRAWS = 128
_STEP = 2**-5


def is_unbiased(replay: Replay, index: int) -> bool:
    """Whether the mean claim, for a quadratic loss, is the slope of that loss's mean.

    A linear loss would not do: under it, a dropout that forgets its mask is unbiased too.
    """
    centre = replay.centre()
    replay.run()
    draw = _next_draw(replay)
    if torch.equal(draw.centre(), centre) or any(o.like.is_complex() for o in replay.call.outputs):
        return False
    loss = _Loss(replay)
    random = replay.direction(index, seed=16)
    if (claim := draw.vjp(loss.gradient(draw.centre()))[index]) is None:
        return False
    # Along the claim, a bias adds up over the elements, while the noise cancels.
    directions = (replay.constrain(index, random.abs() * in_float64(claim).sgn()), random)
    samples = []
    for _ in range(_DRAWS):
        draw = _next_draw(replay)
        claim = draw.vjp(loss.gradient(draw.centre()))[index]
        for direction in directions:
            ahead, behind = (
                draw.values(draw.moved({index: direction}, h)) for h in (_STEP, -_STEP)
            )
            samples.append(
                (inner(claim, direction), (loss.of(ahead) - loss.of(behind)) / (2 * _STEP))
            )
    table = torch.tensor(samples, dtype=torch.float64, device="cpu").view(
        _DRAWS, len(directions), 2
    )
    claimed, measured = table.unbind(-1)
    bias, size = (claimed - measured).mean(0).abs(), measured.mean(0).abs()
    error = tolerances.STANDARD_ERRORS * (claimed - measured).std(0) / math.sqrt(_DRAWS)
    is_telling = bool(error[0] <= size[0] / 2)
    return is_telling and bool((bias <= error + tolerances.LINE_GAP * size).all())


def _next_draw(replay: Replay) -> Replay:
    """The same call, with the random numbers that follow those of the last run."""
    draw = replay.at({})
    draw.random = replay.random.now()
    return draw


class _Loss:
    """A fixed quadratic of the outputs, with products across the last axis of each."""

    def __init__(self, replay: Replay) -> None:
        centre = replay.centre()
        self._sizes = replay.output_sizes()
        widths = [o.like.shape[-1] if o.like.dim() else 1 for o in replay.call.outputs]
        self._axes = [random_vector(width, centre.device, seed=17) for width in widths]
        spread = magnitude(centre) / math.sqrt(len(centre))
        self._linear = spread / 4 * random_vector(len(centre), centre.device, seed=18)

    def gradient(self, values: Tensor) -> Tensor:
        crossed = [
            torch.outer(part.view(-1, len(axis)) @ axis, axis).flatten() / math.sqrt(len(axis))
            for part, axis in zip(values.split(self._sizes), self._axes, strict=True)
        ]
        return self._linear + values + torch.cat(crossed)

    def of(self, values: Tensor) -> float:
        return float(torch.dot(self.gradient(values) + self._linear, values)) / 2
