"""Judges an input by finite differences, in float64 or float32, searching for the step size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.comparison import Comparison, compare
from gradlint.runtime.numerics.differences import StepSize, measure_quickly, measure_thoroughly
from gradlint.runtime.numerics.differentiable import Differentiable, Undefined
from gradlint.runtime.numerics.judgement import Agreement, Judgement
from gradlint.runtime.numerics.noise import backward_noise
from gradlint.runtime.numerics.vectors import as_real, norm

_PROBES = 4
_F = TypeVar("_F", bound=Differentiable)
QUICK_STEP = StepSize(2**-22, kink=1e-4)
_NEARBY_DISTANCE = 2**-6


@dataclass(frozen=True)
class _StepSizes:
    steps: tuple[StepSize, ...]
    fine: float
    """A resolution at which no other step is tried."""


_STEPS = {
    # The second step is large, because a narrow kernel inside ignores small ones.
    torch.float64: _StepSizes(
        (
            StepSize(2**-22, 1e-5),
            StepSize(2**-9, 1e-2),
            StepSize(2**-17, 1e-4),
            StepSize(2**-27, 1e-4, floor=0.0),
            StepSize(2**-14, 1e-3, floor=1.0),
        ),
        1e-4,
    ),
    torch.float32: _StepSizes(
        (
            StepSize(2**-8, 1e-2),
            StepSize(2**-6, 1e-2),
            StepSize(2**-11, 2e-2),
            StepSize(2**-14, 0.1),
        ),
        3e-3,
    ),
}


def agree_quickly(
    function: Differentiable, indices: Sequence[int], may_move: bool = True
) -> Judgement | None:
    """The inputs whose gradient is plainly right."""
    try:
        comparison = compare(function, measure_quickly(function, indices, QUICK_STEP), probes=1)
    except Undefined:
        return None
    if comparison.measurement.compared < tolerances.MIN_COMPARED:
        return agree_quickly(nearby(function), indices, may_move=False) if may_move else None
    tolerance = quick_tolerance(comparison.measurement.noise, comparison.size)
    if not comparison.gap <= tolerance:
        return None
    shares = {index: _share(comparison, index, tolerance) for index in indices}
    visible = {
        index: tolerance / share
        for index, share in shares.items()
        if share * tolerances.QUICK_RESOLUTION > tolerance
    }
    if not visible:
        return None
    return Judgement(Agreement.AGREES, function, list(visible), comparison, resolutions=visible)


def quick_tolerance(noise: float, size: float) -> float:
    """A single projection can be small by chance, so it must agree far more closely."""
    return tolerances.NOISE_MARGIN * noise + tolerances.QUICK_SLACK * size


def _share(comparison: Comparison, index: int, tolerance: float) -> float:
    """How much one input adds to the claim. Its norm is taken only if the projection is small."""
    share, gradient = abs(comparison.contributions[index]), comparison.vjps[0][index]
    if share * tolerances.QUICK_RESOLUTION > tolerance or gradient is None:
        return share
    return norm(as_real(gradient) * as_real(comparison.measurement.directions[0][index]))


def nearby(function: _F) -> _F:
    directions = {index: function.direction(index, seed=5) for index in function.points}
    return function.at(function.moved(directions, _NEARBY_DISTANCE))


def steps_for(function: Differentiable, index: int) -> list[StepSize]:
    """None in half precision. A purely relative step would not move the zeros."""
    steps = _STEPS[function.precision].steps if function.precision in _STEPS else ()
    return [step for step in steps if step.floor != 0 or function.points[index].all()]


def judge_by_small_steps(function: Differentiable, index: int) -> Judgement:
    judgement = _search_steps(function, index)
    comparison = judgement.comparison
    hides_much = (
        comparison is not None and comparison.measurement.compared < tolerances.MOSTLY_COMPARED
    )
    if (
        comparison
        and judgement.result is Agreement.DISAGREES
        and judgement.factor is None
        and not _is_linear(function, index, comparison)
    ):
        there = _search_steps(nearby(function), index)
        return judgement if there.result is not Agreement.AGREES else there
    if judgement.result in (Agreement.KINKED, Agreement.NOT_FINITE) or (
        judgement.holds and hides_much
    ):
        there = _search_steps(nearby(function), index)
        if there.doubt is None:
            return there
    return judgement


def _is_linear(function: Differentiable, index: int, comparison: Comparison) -> bool:
    """A derivative is linear in the direction. At a tie, two directions may pass by luck."""
    step, weights = comparison.measurement.step, comparison.measurement.weights
    directions = [function.direction(index, seed, step.floor) for seed in range(10, 16)]
    mean = sum(directions[1:], directions[0]) / len(directions)
    residual = torch.zeros_like(function.centre())
    try:
        for direction, share in (*((each, 1) for each in directions), (mean, -len(directions))):
            for sign in (1, -1):
                moved = function.moved({index: direction}, sign * step.size)
                residual.add_(function.values(moved) - function.centre(), alpha=sign * share)
    except Undefined:
        return False
    residual = residual.div_(2 * step.size).nan_to_num_(0, 0, 0)
    spread = norm(residual if weights is None else residual * weights)
    return spread <= max(20 * comparison.tolerance, comparison.gap / 3)


def _search_steps(function: Differentiable, index: int) -> Judgement:
    """Try step sizes until one agrees finely, or two disagree alike."""
    sizes = _STEPS[function.precision]
    failures: list[Comparison] = []
    best: Comparison | None = None
    undecided, is_rough = Agreement.KINKED, False
    for step in steps_for(function, index):
        if (comparison := _compare_at(function, index, step)) is None:
            continue
        if not comparison.is_finite:
            return Judgement(Agreement.NOT_FINITE, function, [index])
        is_rough |= comparison.measurement.compared < tolerances.MOSTLY_COMPARED
        if comparison.disagrees:
            for failure in failures:
                if 1 / 3 < failure.gap / comparison.gap < 3 or (
                    0.7 < failure.relative_gap / comparison.relative_gap < 1.4
                ):
                    finest = min(failure, comparison, key=lambda c: c.resolution)
                    return Judgement(
                        Agreement.DISAGREES,
                        function,
                        [index],
                        finest,
                        finest.factor,
                        is_rough=is_rough,
                    )
            failures.append(comparison)
        elif comparison.measurement.compared >= tolerances.MIN_COMPARED:
            undecided = Agreement.NOISY
            # A step that hides the elements that failed, or could not show the gap, clears nothing.
            failures = [failure for failure in failures if not _clears(comparison, failure)]
            if best is None or comparison.resolution <= best.resolution:
                best = comparison
            if not failures and (best.resolution <= sizes.fine or _is_all_zero(best)):
                break
    if best is None or failures:
        return Judgement(undecided, function, [index])
    return _conclude(function, index, best)


def _conclude(function: Differentiable, index: int, best: Comparison) -> Judgement:
    is_negligible = best.is_flat and best.tolerance <= tolerances.NEGLIGIBLE_SLOPE * max(
        1.0, norm(function.centre())
    )
    if _is_all_zero(best) or is_negligible:
        return Judgement(Agreement.BOTH_ZERO, function, [index], best)
    # A few projections may show an error at half its size.
    if (resolution := 2 * best.resolution) > tolerances.RESOLUTION:
        return Judgement(Agreement.NOISY, function, [index], best)
    return Judgement(Agreement.AGREES, function, [index], best, resolutions={index: resolution})


def _compare_at(function: Differentiable, index: int, step: StepSize) -> Comparison | None:
    try:
        measurement = measure_thoroughly(function, [index], step)
    except Undefined:
        return None  # The step leaves the forward's domain, or changes the shape of its output.
    comparison = compare(function, measurement, _PROBES)
    if (
        function.may_hide_rounding
        and comparison.disagrees
        and comparison.relative_gap < tolerances.RESOLUTION
    ):
        # Twice the margin, as rounding by truncation, like TF32's, has a bias as well.
        noise = backward_noise(function, index, comparison.cotangents[0])
        comparison.tolerance += 2 * tolerances.NOISE_MARGIN * noise * comparison.size
    gradient = comparison.vjps[0][index]
    if not comparison.is_finite and gradient is not None and index not in function.held_still:
        # One NaN, which the real backward may never produce, must not hide all the rest.
        is_broken = ~gradient.to_dense().isfinite()
        if 0 < int(is_broken.sum()) < tolerances.MIN_COMPARED * is_broken.numel():
            function.held_still[index] = is_broken
            return _compare_at(function, index, step)
    return comparison


def _is_all_zero(comparison: Comparison) -> bool:
    return comparison.size == 0 and not any(comparison.claimed)


def _clears(agreement: Comparison, failure: Comparison) -> bool:
    return (
        agreement.measurement.compared >= failure.measurement.compared
        and agreement.resolution < failure.relative_gap / 2
    )
