"""Measures noise, which no dtype tells: a float32 kernel may round its operands to ten bits."""

from __future__ import annotations

import collections

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude
from gradlint.runtime.numerics.differentiable import Differentiable

_INTERVALS = 16


def jumps_along(function: Differentiable, index: int, span: Tensor, ulps: Tensor) -> Tensor:
    """For each output, the largest jump on the way that its own rounding does not account for.

    A fourth difference vanishes where a function is smooth, and is three times a jump inside.
    """
    window: collections.deque[Tensor] = collections.deque([function.centre()], maxlen=5)
    largest = torch.zeros_like(ulps)
    for step in range(1, _INTERVALS + 1):
        window.append(function.values(function.moved({index: span}, step / _INTERVALS)))
        if len(window) == 5:
            a, b, c, d, e = window
            fourth = (a + e - 4 * (b + d) + 6 * c).nan_to_num_(0, 0, 0).abs_()
            largest = torch.maximum(largest, fourth if step in (4, _INTERVALS) else fourth / 3)
    return largest.sub_(ulps, alpha=tolerances.FOURTH_DIFFERENCE_ULPS).clamp_(min=0)


def backward_noise(function: Differentiable, index: int, cotangent: Tensor) -> float:
    """The relative rounding of backward, which but for that is linear in its incoming gradient."""
    cotangent = cotangent * function.gain_for(cotangent)
    first, second = function.vjp(cotangent)[index], function.vjp(0.7 * cotangent)[index]
    if first is None or second is None or not (size := magnitude(second)):
        return 0.0
    noise = distance(0.7 * first.to(torch.promote_types(first.dtype, torch.float32)), second) / size
    # Any more is no rounding: such a backward clips, or ignores, what it is given.
    return noise if noise <= tolerances.LARGEST_ROUNDING else 0.0
