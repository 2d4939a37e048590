"""Clamps whose backward also lets gradient through where they saturate."""

from __future__ import annotations

import torch
from torch import Tensor

from gradlint.runtime.explain.estimators import passes_through
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.differentiable import Differentiable
from gradlint.runtime.numerics.judgement import Judgement
from gradlint.runtime.numerics.lines import Segment
from gradlint.runtime.numerics.vectors import (
    as_real,
    shaped_like,
)
from gradlint.runtime.replay.replay import Replay

_NUDGE = 1e-3
"""A small move, as a share of the input's largest element."""


def is_clamp(replay: Replay, judgement: Judgement) -> bool:
    operands = sum(item.is_argument for item in replay.call.inputs)
    return _is_elementwise_clamp(judgement, operands) or _is_projection(judgement)


def _is_projection(judgement: Judgement) -> bool:
    """A clamp of the norm: it leaves small inputs, and its own results, as they are."""
    function, (index,) = judgement.function, judgement.indices
    point = function.points[index]
    if not (passes_through(judgement) and function.claim(index).all()):
        return False
    fixed = (point / 1024, shaped_like(function.centre(), point))
    slack = max(tolerances.LEAST_ROUNDING, 2 * torch.finfo(function.precision).eps)
    return all(torch.allclose(function.values({index: x}), as_real(x), slack, 0) for x in fixed)


def _is_elementwise_clamp(judgement: Judgement, operands: int) -> bool:
    function, comparison, (index,) = judgement.function, judgement.comparison, judgement.indices
    assert comparison is not None
    measurement, gradient = comparison.measurement, comparison.vjps[0][index]
    slope, cotangent = measurement.slopes[0], comparison.cotangents[0]
    if gradient is None or gradient.numel() != len(slope) or gradient.is_complex():
        return False
    true = slope / as_real(measurement.directions[0][index])
    claims = torch.stack([as_real(each[index]) for each in comparison.vjps])  # type: ignore[arg-type]
    claimed = claims / torch.stack(comparison.cotangents)
    is_seen = (cotangent != 0) & (as_real(measurement.directions[0][index]) != 0)
    is_flat, is_active = is_seen & (slope == 0), is_seen & (slope != 0)
    if not claims[:, is_flat].any():
        return False
    # A long step crosses the bound in some elements, whose slope is then a blend.
    share = tolerances.MIN_COMPARED if isinstance(comparison.function, Segment) else 1.0
    uphill = float(true[is_active].median()) if is_active.any() else 1.0
    is_linear = _is_mostly(true[is_active], uphill, share)
    # The slope at a bound may have any sign; a formula that runs on past the bound may not.
    is_held_at_bounds = not is_linear and len(claimed[:, is_flat].float().unique()) <= 2
    if (claimed[:, is_flat] * uphill < 0).any() and not is_held_at_bounds:
        return False
    if is_active.any():
        ratio = claimed[0, is_active] / true[is_active]
        is_varied = not _is_mostly(ratio, float(ratio.median()), share)
        is_smoothed = is_linear and is_varied and bool((ratio > 0).all())
        # With several inputs and a varying slope it is a fused op, which has forgotten its mask.
        is_fused = not is_linear and operands > 1
        if (
            is_fused
            or (is_linear and uphill < 0)
            or not (_is_mostly(ratio, 1.0, share) or is_smoothed)
        ):
            return False
    return _stays_flat(function, index, is_flat) and _can_leave(function, index, is_flat)


def _is_mostly(values: Tensor, value: float, share: float) -> bool:
    is_close = (values - value).abs() <= tolerances.SAME_SLOPE * abs(value)
    return int(is_close.count_nonzero()) >= share * len(values)


def _stays_flat(function: Differentiable, index: int, is_flat: Tensor) -> bool:
    """A saturated output ignores a small move; one at a turning point, as of a square, does not."""
    point = function.points[index]
    moved = function.values({index: point + _NUDGE * float(point.abs().max())})
    return 2 * int((moved == function.centre())[is_flat].sum()) >= int(is_flat.sum())


def _can_leave(function: Differentiable, index: int, is_flat: Tensor) -> bool:
    """A saturated output comes back for other inputs; one that a mask zeroed never does."""
    point, centre = function.points[index], function.centre()
    others = (-point, point * 1e-3, point + 1e3, point - 1e3)
    return any(bool((function.values({index: other}) != centre)[is_flat].any()) for other in others)
