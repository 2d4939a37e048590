"""Finds a point at which a loss is small, so that its rounding is too."""

from __future__ import annotations

import contextlib

import torch

from gradlint.runtime.numerics.differentiable import Differentiable, Undefined
from gradlint.runtime.numerics.lines import LinePlan, end_of
from gradlint.runtime.numerics.vectors import in_float64, norm

_STEPS = 40
_FIRST_STEP = 2**-3


def lowered(function: Differentiable, index: int) -> Differentiable:
    """One row of a bounded loss moves it by less than its rounding, unless the others add little.

    Rprop needs only the gradient's signs, and no learning rate.
    """
    best = current = function
    step = function.direction(index, seed=19).abs() * _FIRST_STEP
    largest, signs = 4 * step, torch.zeros_like(step)
    with contextlib.suppress(Undefined):
        for _ in range(_STEPS):
            centre = current.centre()
            gradient = current.vjp(centre * current.gain_for(centre))[index]
            if gradient is None or gradient.is_complex():
                break
            previous, signs = signs, in_float64(gradient).nan_to_num(0, 0, 0).sign()
            step = torch.minimum(step * torch.where(previous * signs < 0, 0.5, 1.2), largest)
            move = function.constrain(index, -step * signs)
            current = function.at(
                {index: end_of(current.points[index], move, LinePlan(1), 1, True)}
            )
            if not current.centre().isfinite().all():
                break
            best = min(best, current, key=lambda each: norm(each.centre()))
    return best
