"""Gaps that come of approximating, and of no wrong formula."""

from __future__ import annotations

import math

import torch

from gradlint.config.intent import Intent
from gradlint.runtime.explain.elements import elements_of
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.numerics.judgement import Agreement, Judgement
from gradlint.runtime.record.call import Call


def gap_of(judgement: Judgement) -> float:
    assert judgement.comparison is not None
    is_scaled = judgement.factor is not None
    return abs((judgement.factor or 0.0) - 1) if is_scaled else judgement.comparison.relative_gap


def is_negligible(call: Call, judgement: Judgement, intent: Intent) -> bool:
    """Declared, or too small to speak of."""
    gap = gap_of(judgement)
    is_rounded_constant = judgement.factor is not None and gap <= tolerances.ROUNDED_CONSTANT
    if gap <= (intent.rtol or 0.0) or is_rounded_constant:
        return True
    return is_diffuse(call, judgement, tolerances.APPROXIMATE)


def is_diffuse(call: Call, judgement: Judgement, limit: float) -> bool:
    """Within the limit, spread over the elements, and not a constant factor."""
    function, comparison, (index,) = judgement.function, judgement.comparison, judgement.indices
    assert comparison is not None
    count = function.points[index].numel()
    is_scaled = judgement.factor is not None and count > 1 and not call.callee.is_from_torch
    if gap_of(judgement) > limit or is_scaled:
        return False
    if function.precision is not torch.float64:
        return True  # Noise hides single elements.
    typical = magnitude(comparison.vjps[0][index]) / math.sqrt(count)
    return all(
        element.error <= tolerances.DIFFUSE * limit * max(abs(element.measured), typical)
        for element in elements_of(function, index, comparison)
    )


def leniently(judgement: Judgement) -> Agreement:
    """For a forward that iterates, or adds jitter, so that its backward is seldom exact."""
    is_close = judgement.result is Agreement.DISAGREES and gap_of(judgement) <= tolerances.SOLVER
    return Agreement.AGREES if is_close else judgement.result
