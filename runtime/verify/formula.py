"""Is the formula right? Cheap while things agree, and thorough when they do not."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gradlint.runtime.verify.comparison import Comparison, aligned_factor, compare
from gradlint.runtime.verify.differences import Step, measure_quickly, measure_thoroughly
from gradlint.runtime.verify.replay import ReplayError
from gradlint.runtime.verify.subject import Subject
from gradlint.runtime.verify.vectors import as_real, norm

MIN_COMPARED = 0.5
"""With fewer of its outputs clear of kinks, a point proves nothing."""
_PROBES = 4
_MAX_SEPARATE_INPUTS = 8
_QUICK_STEP = Step(2**-22, kink=1e-4)
_NEARBY_DISTANCE = 2**-6


@dataclass(frozen=True)
class _Ladder:
    steps: tuple[Step, ...]
    fine: float
    """A resolution at which no other step is tried."""
    coarse: float
    """The worst resolution that still counts as verified."""


_HALF_LADDER = _Ladder((Step(2**-4, 0.2), Step(2**-3, 0.2), Step(2**-6, 0.3)), 0.05, 0.6)
_LADDERS = {
    # The second step is large, because a narrow kernel inside ignores small ones.
    torch.float64: _Ladder(
        (
            Step(2**-22, 1e-5),
            Step(2**-9, 1e-2),
            Step(2**-17, 1e-4),
            Step(2**-27, 1e-4, floor=0.0),
            Step(2**-14, 1e-3, floor=1.0),
        ),
        1e-4,
        1e-2,
    ),
    torch.float32: _Ladder(
        (Step(2**-8, 1e-2), Step(2**-6, 1e-2), Step(2**-11, 2e-2), Step(2**-14, 0.1)), 3e-3, 0.1
    ),
}


class Result(enum.Enum):
    AGREES = enum.auto()
    BOTH_ZERO = enum.auto()
    DISAGREES = enum.auto()
    KINKED = enum.auto()
    NOISY = enum.auto()
    NOT_FINITE = enum.auto()


UNDECIDED = {
    Result.KINKED: "it is not smooth at or near these values",
    Result.NOISY: "rounding noise hides the derivative",
    Result.NOT_FINITE: "its values or gradients are not finite",
}


@dataclass
class Outcome:
    result: Result
    subject: Subject
    """Where the comparison was made: at the real values, or at generic ones nearby."""
    indices: Sequence[int]
    comparison: Comparison | None = None
    factor: float | None = None


def check_formula(subject: Subject, *, thorough: bool) -> list[Outcome]:
    """One outcome for each input, or for each group of inputs that agree."""
    indices = [index for index, point in subject.points.items() if point.numel()]
    if not indices or not sum(subject.output_sizes()):
        return [Outcome(Result.AGREES, subject, indices)]
    outcomes = []
    is_wide = subject.precision is torch.float64
    if is_wide and (not thorough or len(indices) > _MAX_SEPARATE_INPUTS):
        agreed = _agree_quickly(subject, indices)
        outcomes += [agreed] if agreed else []
        indices = [index for index in indices if not agreed or index not in agreed.indices]
    for index in indices:
        agreed = _agree_quickly(subject, [index]) if outcomes and is_wide and not thorough else None
        outcomes.append(agreed or judge(subject, index))
    return outcomes


def judge_throughout(subject: Subject) -> Result:
    """One result for all inputs. Stops at the first that fails to agree: a region has hundreds."""
    indices = [index for index, point in subject.points.items() if point.numel()]
    agreed = _agree_quickly(subject, indices) if subject.precision is torch.float64 else None
    overall = Result.AGREES if agreed else Result.BOTH_ZERO
    for result in (
        judge(subject, i).result for i in indices if not (agreed and i in agreed.indices)
    ):
        if result is Result.AGREES:
            overall = result
        elif result is not Result.BOTH_ZERO:
            return result
    return overall


def _agree_quickly(
    subject: Subject, indices: Sequence[int], may_move: bool = True
) -> Outcome | None:
    """The inputs whose gradient is plainly right."""
    try:
        comparison = compare(subject, measure_quickly(subject, indices, _QUICK_STEP), probes=1)
    except ReplayError:
        return None
    if comparison.measurement.compared < MIN_COMPARED:
        return _agree_quickly(_nearby(subject), indices, may_move=False) if may_move else None
    # A single projection can be small by chance, so it must agree far more closely.
    tolerance = 3 * comparison.measurement.noise + 1e-7 * comparison.size
    if not comparison.gap <= tolerance:
        return None
    visible = [index for index in indices if _is_visible(comparison, index, 300 * tolerance)]
    return Outcome(Result.AGREES, subject, visible, comparison) if visible else None


def _is_visible(comparison: Comparison, index: int, threshold: float) -> bool:
    if abs(comparison.contributions[index]) > threshold:
        return True
    gradient, direction = comparison.pulled[0][index], comparison.measurement.directions[0][index]
    return gradient is not None and norm(as_real(gradient) * as_real(direction)) > threshold


def _nearby(subject: Subject) -> Subject:
    directions = {index: subject.direction(index, seed=5) for index in subject.points}
    return subject.at(subject.moved(directions, _NEARBY_DISTANCE))


def judge(subject: Subject, index: int) -> Outcome:
    outcome = _climb(subject, index)
    comparison = outcome.comparison
    hides_much = comparison is not None and comparison.measurement.compared < 0.9
    if (
        comparison
        and outcome.result is Result.DISAGREES
        and outcome.factor is None
        and not _is_linear(subject, index, comparison)
    ):
        nearby = _climb(_nearby(subject), index)
        return outcome if nearby.result is not Result.AGREES else nearby
    if outcome.result in (Result.KINKED, Result.NOT_FINITE) or (
        outcome.result in (Result.AGREES, Result.BOTH_ZERO) and hides_much
    ):
        nearby = _climb(_nearby(subject), index)
        if nearby.result not in UNDECIDED:
            return nearby
    return outcome


def _is_linear(subject: Subject, index: int, comparison: Comparison) -> bool:
    """A derivative is linear in the direction. At a tie, two directions may pass by luck."""
    step, weights = comparison.measurement.step, comparison.measurement.weights
    directions = [subject.direction(index, seed, step.floor) for seed in range(10, 16)]
    mean = sum(directions[1:], directions[0]) / len(directions)
    residual = torch.zeros_like(subject.centre())
    try:
        for direction, share in (*((each, 1) for each in directions), (mean, -len(directions))):
            for sign in (1, -1):
                moved = subject.moved({index: direction}, sign * step.size)
                residual.add_(subject.values(moved) - subject.centre(), alpha=sign * share)
    except ReplayError:
        return False
    residual = residual.div_(2 * step.size).nan_to_num_(0, 0, 0)
    spread = norm(residual if weights is None else residual * weights)
    return spread <= max(20 * comparison.tolerance, comparison.gap / 3)


def _climb(subject: Subject, index: int) -> Outcome:
    """Try step sizes until one agrees finely, or two disagree alike."""
    ladder = _LADDERS.get(subject.precision, _HALF_LADDER)
    failures: list[Comparison] = []
    best: Comparison | None = None
    undecided = Result.KINKED
    for step in ladder.steps:
        if (comparison := _compare_at(subject, index, step)) is None:
            continue
        if not comparison.is_finite:
            return Outcome(Result.NOT_FINITE, subject, [index])
        if comparison.disagrees:
            for failure in failures:
                if 1 / 3 < failure.gap / comparison.gap < 3 or (
                    0.7 < failure.relative_gap / comparison.relative_gap < 1.4
                ):
                    finest = min(failure, comparison, key=lambda c: c.resolution)
                    return Outcome(Result.DISAGREES, subject, [index], finest, finest.factor)
            failures.append(comparison)
        elif comparison.measurement.compared >= MIN_COMPARED:
            undecided = Result.NOISY
            # A step that hides the elements that failed, or could not show the gap, clears nothing.
            failures = [failure for failure in failures if not _clears(comparison, failure)]
            if best is None or comparison.resolution <= best.resolution:
                best = comparison
            if not failures and (best.resolution <= ladder.fine or _is_all_zero(best)):
                break
    if best is None or failures:
        return Outcome(undecided, subject, [index])
    return _conclude(subject, index, best, ladder)


def _conclude(subject: Subject, index: int, best: Comparison, ladder: _Ladder) -> Outcome:
    is_negligible = best.is_flat and best.tolerance <= 1e-8 * max(1.0, norm(subject.centre()))
    if _is_all_zero(best) or is_negligible:
        return Outcome(Result.BOTH_ZERO, subject, [index], best)
    if best.resolution > ladder.coarse:
        return Outcome(Result.NOISY, subject, [index], best)
    if ladder is _HALF_LADDER:
        factor, margin = aligned_factor(subject, best)
        if abs(factor - 1) > 2 * margin:
            return Outcome(Result.DISAGREES, subject, [index], best, factor)
        if not margin <= 0.15:
            return Outcome(Result.NOISY, subject, [index], best)
    return Outcome(Result.AGREES, subject, [index], best)


def _compare_at(subject: Subject, index: int, step: Step) -> Comparison | None:
    if step.floor == 0 and not subject.points[index].all():
        return None  # A purely relative step would not move the zeros.
    try:
        measurement = measure_thoroughly(subject, [index], step)
    except ReplayError:
        return None  # The step leaves the forward's domain, or changes the shape of its output.
    comparison = compare(subject, measurement, _PROBES)
    gradient = comparison.pulled[0][index]
    if not comparison.is_finite and gradient is not None and index not in subject.held_still:
        # One NaN, which the real backward may never produce, must not hide all the rest.
        is_broken = ~gradient.to_dense().isfinite()
        if 0 < int(is_broken.sum()) < MIN_COMPARED * is_broken.numel():
            subject.held_still[index] = is_broken
            return _compare_at(subject, index, step)
    return comparison


def _is_all_zero(comparison: Comparison) -> bool:
    return comparison.size == 0 and not any(comparison.claimed)


def _clears(agreement: Comparison, failure: Comparison) -> bool:
    return (
        agreement.measurement.compared >= failure.measurement.compared
        and agreement.resolution < failure.relative_gap / 2
    )
