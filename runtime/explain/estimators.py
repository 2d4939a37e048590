"""What the backward of a step function or quantiser must still get right.

It stands in for a derivative that is zero, so it may be masked, smoothed or scaled down. But a step
along it must raise the loss, and an input that forward is smooth in must get its true gradient.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.core import ops
from gradlint.core.findings import Severity
from gradlint.runtime.codes import missing_gradient
from gradlint.runtime.evidence import Fault
from gradlint.runtime.explain.jumps import jump_in, rounds_visibly
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude
from gradlint.runtime.numerics.differentiable import Differentiable
from gradlint.runtime.numerics.formula import judge
from gradlint.runtime.numerics.judgement import Judgement
from gradlint.runtime.numerics.vectors import (
    as_real,
    in_float64,
    inner,
    norm,
    random_vector,
    shaped_like,
)
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.replay.unrounding import Unrounding

_COTANGENTS, _COSINE_PROBES = 4, 24
_SHORT, _LONG = (2**-6,), (2**-3, 2**-1, 2.0, 8.0)
_FAR = max(_LONG)
_LEAST_CHANGES = 8
_LEAST_JUMPS = 24


def is_estimator(replay: Replay, judgement: Judgement) -> bool:
    """For an input in which forward jumps."""
    (index,) = judgement.indices
    unrounded = _without_rounding(replay)
    # A quantiser's scale moves every level at once, so no long step shows what it is meant to do.
    if is_scale(replay, index):
        cosines = [_cosine(replay, each, index) for each in unrounded]
        return max((c for c in cosines if c is not None), default=1.0) >= tolerances.NEARLY_PARALLEL
    if _misses_what_moves(replay, judgement) or _is_scaled_up(replay, judgement):
        return False
    if unrounded and _repeats_a_scale(replay, judgement):
        return False
    if not unrounded and _alters_own_slope(judgement):
        return False
    found = [_alignment(replay, each, index, _SHORT) for each in unrounded]
    found.append(_alignment(replay, replay, index, _LONG))
    return max((each for each in found if each is not None), default=1.0) >= tolerances.UPHILL


def is_mostly_smooth(replay: Replay, judgement: Judgement) -> bool:
    """Whether every output has a slope, and forward's jumps add nothing to it over a long step.

    Such a forward only changes branch now and then, as an eigenvector changes sign, so it has no
    zero derivative to stand in for. A quantiser that takes its scale from the data has a slope in
    every output too, but its jumps move it further.
    """
    comparison, (index,) = judgement.comparison, judgement.indices
    assert comparison is not None
    slope, direction = comparison.measurement.slopes[0], comparison.measurement.directions[0]
    if not slope.all():
        return False
    with contextlib.suppress(ReplayError):
        return norm(slope) > norm(_secant(replay, index, direction[index], _FAR)) / (2 * _FAR)
    return False


def _cosine(replay: Replay, reference: Replay, index: int) -> float | None:
    """Between the claimed and the reference's change, over many incoming gradients."""
    direction = replay.direction(index, seed=13)
    change = _secant(reference, index, direction, 2**-12)
    cotangents = [random_vector(len(change), change.device, 80 + n) for n in range(_COSINE_PROBES)]
    pairs = [(inner(replay.vjp(v.clone())[index], direction), inner(v, change)) for v in cotangents]
    size = math.prod(math.hypot(*side) for side in zip(*pairs, strict=True))
    return sum(claimed * measured for claimed, measured in pairs) / size if size else None


def _alters_own_slope(judgement: Judgement) -> bool:
    """Whether an elementwise forward has a slope between its jumps, and backward another."""
    comparison, (index,) = judgement.comparison, judgement.indices
    assert comparison is not None
    measurement, gradient = comparison.measurement, comparison.vjps[0][index]
    is_live = measurement.slopes[0] != 0
    if gradient is None or len(claim := as_real(gradient)) != len(is_live) or not is_live.any():
        return False
    pairs = zip(measurement.slopes, measurement.directions, strict=True)
    first, *others = ((slope / as_real(direction[index]))[is_live] for slope, direction in pairs)
    if not (others and torch.allclose(first, others[0], tolerances.SAME_SLOPE, 0)):
        return False
    claimed = (claim / comparison.cotangents[0])[is_live]
    is_right = torch.isclose(claimed, first, tolerances.SAME_SLOPE, 0)
    return int(is_right.count_nonzero()) < (1 - tolerances.MOSTLY_COMPARED) * len(first)


def is_excused_beside_jumps(replay: Replay, judgement: Judgement) -> bool:
    """For an input in which forward is smooth. Its gradient may be that of the unrounded values."""
    (index,) = judgement.indices
    if unrounded := _without_rounding(replay):
        return judge(unrounded[0], index).holds
    alignment = _alignment(replay, replay, index, _SHORT)
    return judgement.factor is None and (alignment or 0.0) >= tolerances.NEARLY_PARALLEL


def is_scale(replay: Replay, index: int) -> bool:
    """A number, or one for each channel, beside a larger input: a step size, a bound or a bias."""
    point = replay.points[index]
    largest = max(item.snapshot.like.numel() for item in replay.call.inputs)
    return point.numel() < largest and sum(size > 1 for size in point.shape) <= 1


def is_slowed_scale(replay: Replay, judgement: Judgement) -> bool:
    """A quantiser's own scale is often made to learn more slowly. A bias beside it is not."""
    (index,) = judgement.indices
    if not (is_scale(replay, index) and 0 < (judgement.factor or 0.0) < 1):
        return False
    others = {i: replay.direction(i, seed=13) for i in replay.points if i != index}
    step = {index: replay.direction(index, seed=13)}
    here, there = (
        each.values(each.moved(step, 2**-3)) - each.centre()
        for each in (replay, replay.at(replay.moved(others, 1.0)))
    )
    return not others or distance(here, there) > tolerances.RESOLUTION * magnitude(here)


def dead_estimator(replay: Replay, index: int) -> Fault | None:
    """For an input whose true gradient is zero, and so is its claim: was one meant to pass?"""
    if (jump := jump_in(replay, index)) is None:
        return None
    # A masked estimator is alive at the jump, or else near zero.
    places = [replay, replay.at({index: jump}), replay.at({index: replay.points[index] / 1024})]
    for place in places:
        with contextlib.suppress(ReplayError):
            if place.claim(index).any():
                return None
    # An input that only chooses, as a threshold or an index does, rightly gets nothing.
    if any(replay.claim(other).any() for other in replay.points):
        step = replay.moved({index: replay.direction(index, seed=13)}, 2**-20)
        unrounded = _without_rounding(replay)[:1]
        is_rounded = any(not torch.equal(each.values(step), each.centre()) for each in unrounded)
        if is_scale(replay, index) or not is_rounded:
            return None
    name = replay.call.input_name(index)
    return Fault(
        missing_gradient.RULE,
        f"forward is a step function of `{name}`, and backward passes no gradient to it",
        {"input": name, "pattern": "dead-estimator"},
        help="pass the incoming gradient through; if none is meant to pass, call "
        "`ctx.mark_non_differentiable`, or declare `# gradlint: surrogate` on the class",
        severity=Severity.WARNING,
        input_index=index,
    )


def _without_rounding(replay: Replay) -> list[Replay]:
    """Forward with its rounding taken out, and with its rounding errors held as they are now."""
    if not rounds_visibly(replay):
        return []
    dropped, frozen = replay.at({}), replay.at({})
    dropped.unrounding, frozen.unrounding = Unrounding(), Unrounding(keeps_errors=True)
    frozen.centre()
    return [dropped, frozen]


def _alignment(
    replay: Replay, reference: Replay, index: int, lengths: Sequence[float]
) -> float | None:
    """How well steps along the claimed gradient raise `<v, reference>`: about 1 for the true
    gradient or a masked one, 0 for an unrelated one, -1 for its negative. None if nothing moves."""
    point, centre = in_float64(replay.points[index]), replay.centre()
    spread = magnitude(point) / math.sqrt(point.numel()) or 1.0
    cotangents = [random_vector(len(centre), centre.device, 80 + n) for n in range(_COTANGENTS)]
    claims = [(v, replay.vjp(v)[index]) for v in cotangents]
    steps = [
        (v, in_float64(g).nan_to_num(0, 0, 0)) for v, g in claims if magnitude(g) and g is not None
    ]
    rise = uncancelled = ideal = changes = 0.0
    best = None
    for length in lengths:
        for seed, (cotangent, step) in enumerate(steps):
            step = step * (spread * math.sqrt(int(step.count_nonzero())) / norm(step))
            signs = shaped_like(
                random_vector(len(as_real(step)), step.device, 90 + seed), step
            ).sgn()
            with contextlib.suppress(ReplayError):
                along, across = (_secant(reference, index, u, length) for u in (step, step * signs))
                rise += float(torch.dot(cotangent, along))
                uncancelled += float((cotangent * along).abs().sum())
                # What a step of this size gains by chance, times what a parallel one gains more.
                ideal += norm(cotangent * across) * norm(step) ** 2 / norm(step.abs().square())
                changes += int(along.count_nonzero())
        if uncancelled and (changes >= _LEAST_CHANGES or length == lengths[-1]):
            found = rise / min(uncancelled, ideal or math.inf)
            best = found if best is None else max(best, found)
    return best


def _secant(function: Differentiable, index: int, step: Tensor, length: float) -> Tensor:
    ahead, behind = (function.values(function.moved({index: step}, h)) for h in (length, -length))
    change = (ahead - behind).nan_to_num_(0, 0, 0)
    noise = tolerances.ROUNDING_ULPS * torch.finfo(function.precision).eps * ahead.abs()
    return change.masked_fill_(change.abs() <= noise, 0)


def _misses_what_moves(replay: Replay, judgement: Judgement) -> bool:
    """Whether backward passes nothing from the outputs that have a slope, or are about to jump."""
    comparison, (index,) = judgement.comparison, judgement.indices
    assert comparison is not None
    slope = comparison.measurement.slopes[0]
    if not comparison.is_flat and not magnitude(replay.vjp(slope / slope.abs().max())[index]):
        return True
    if not ops.ROUNDING.isdisjoint(replay.run().operations):
        return False  # It has jumps everywhere, and its estimator may pass only some.
    direction = replay.direction(index, seed=14)
    for length in (2**-8, 2**-6, 2**-4, 2**-2):
        with contextlib.suppress(ReplayError):
            change = _secant(replay, index, direction, length)
            if int(change.count_nonzero()) >= _LEAST_JUMPS:
                return not magnitude(replay.vjp(change / change.abs().max())[index])
    return False


def _is_scaled_up(replay: Replay, judgement: Judgement) -> bool:
    """Rounding to a grid has a slope of one on average, and so no more may be claimed for it."""
    operations = replay.run().operations.keys()
    if ops.ROUNDING.isdisjoint(operations) or operations & (ops.STEPS - ops.ROUNDING):
        return False
    if passes_through(judgement):
        return False
    unrounded, (index,) = _without_rounding(replay)[0], judgement.indices
    direction = replay.direction(index, seed=13)
    slope = _secant(unrounded, index, direction, _SHORT[0]) / (2 * _SHORT[0])
    if not (size := norm(slope)):
        return False
    return inner(replay.vjp(slope / size)[index], direction) / size > tolerances.SCALED_UP


def _repeats_a_scale(replay: Replay, judgement: Judgement) -> bool:
    """Whether backward is the unrounded gradient times a factor that goes with the inputs' scale.

    A deliberate factor is a constant, or none at all.
    """
    if passes_through(judgement):
        return False
    (index,) = judgement.indices
    larger = replay.at({each: 4 * point for each, point in replay.points.items()})
    here, there = (_factor_of(each, index) for each in (replay, larger))
    is_steady = larger.claim(index).equal(replay.claim(index))
    return bool(here and there and not is_steady and not 1 / 2 < here / there < 2)


def _factor_of(replay: Replay, index: int) -> float | None:
    """The ratio of the claimed gradient to the unrounded one, if the two are parallel."""
    unrounded = _without_rounding(replay)[0]
    if (_cosine(replay, unrounded, index) or 0.0) < 1 - tolerances.SAME_SLOPE:
        return None
    direction = replay.direction(index, seed=13)
    slope = _secant(unrounded, index, direction, 2**-12) / 2**-11
    return inner(replay.vjp(slope.clone())[index], direction) / norm(slope) ** 2


def passes_through(judgement: Judgement) -> bool:
    """Whether each element's gradient is the incoming one, or zero."""
    comparison = judgement.comparison
    assert comparison is not None
    incoming = comparison.cotangents[0]
    gradient = judgement.function.vjp(incoming.clone())[judgement.indices[0]]
    if gradient is None or len(claim := as_real(gradient)) != len(incoming):
        return False
    is_passed = torch.isclose(claim, incoming, rtol=tolerances.SAME_SLOPE, atol=0)
    return bool(claim.any()) and bool((is_passed | (claim == 0)).all())
