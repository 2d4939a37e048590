"""Finds a jump in a forward, and tells it from the rounding of a narrow kernel."""

from __future__ import annotations

import contextlib
import math

import torch
from torch import Tensor

from gradlint.core import ops
from gradlint.runtime.internals.dtypes import is_narrow
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.differentiable import Differentiable
from gradlint.runtime.numerics.vectors import norm
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.replay.sandbox import INTEGER_CAST

_REACHES = (1, 30)


def rounds_visibly(replay: Replay) -> bool:
    return not ops.STEPS.isdisjoint(replay.run().operations)


def jump_in(replay: Replay, index: int) -> Tensor | None:
    """A value of the input at which forward jumps, if one is found."""
    operations = replay.run().operations
    is_meant = INTEGER_CAST in operations or not ops.STEPS.isdisjoint(operations)
    is_half = is_narrow(replay.precision)
    if is_half:
        least = tolerances.LARGEST_ROUNDING
    else:
        least = tolerances.LEAST_JUMP[replay.precision][is_meant]
    for reach in _REACHES:
        # A step may leave the forward's domain.
        with contextlib.suppress(ReplayError):
            sides = _bisect(replay, index, reach, least)
            if sides and (is_meant or not is_half or not _is_steep(replay, index, *sides)):
                return sides[0]
    return None


def _is_steep(function: Differentiable, index: int, before: Tensor, after: Tensor) -> bool:
    """A narrow input moves by whole units, so a steep forward seems to jump at each of them.

    Over five units such a change grows fivefold, and a real jump stays as it is.
    """
    before, after = (x.to(function.precision).to(x.dtype) for x in (before, after))
    near, far = (
        function.values({index: after + margin}) - function.values({index: before - margin})
        for margin in (0, 2 * (after - before))
    )
    largest = near.nan_to_num(0, 0, 0).abs().argmax()
    return bool(far[largest].abs() > 2.5 * near[largest].abs())


def _bisect(function: Differentiable, index: int, reach: float, least: float) -> list[Tensor]:
    """The input on either side of a jump, or nothing."""
    direction = {index: function.direction(index, seed=8)}

    def values(length: float) -> Tensor:
        return function.values(function.moved(direction, reach * length)).nan_to_num(0, 0, 0)

    low, high = -0.71, 0.83
    line = [values(length) for length in (low, (low + high) / 2, high)]
    bends = []
    for _ in range(24 if function.precision is torch.float64 else 14):
        # Follow the half that bends most: a steep slope must not draw the search from a jump.
        quarter = (high - low) / 4
        line = [line[0], values(low + quarter), line[1], values(high - quarter), line[2]]
        halves = [(line[n] - 2 * line[n + 1] + line[n + 2]).abs().max(0) for n in (0, 2)]
        half = int(halves[0].values < halves[1].values)
        low, line = low + 2 * half * quarter, line[2 * half : 2 * half + 3]
        high = low + 2 * quarter
        bends.append(float(halves[half].values))
    # Halving the interval at least halves a continuous bend, and leaves a jump as it is.
    is_half = is_narrow(function.precision)
    typical = float(line[1].abs().max()) if is_half else norm(line[1]) / math.sqrt(len(line[1]))
    size = max(abs(float(line[1][halves[half].indices])), typical)
    if bends[-1] > max(0.5 * max(bends[-6:-3]), least * size):
        return [function.moved(direction, reach * length)[index] for length in (low, high)]
    return []
