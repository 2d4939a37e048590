"""Judges one region of an input by integrating its claimed gradient along lines."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.numerics.comparison import Comparison, compare, rms
from gradlint.runtime.numerics.differentiable import Differentiable, Undefined
from gradlint.runtime.numerics.judgement import Agreement, Judgement
from gradlint.runtime.numerics.lines import LinePlan, Segment, draw_line
from gradlint.runtime.numerics.noise import backward_noise, jumps_along
from gradlint.runtime.numerics.regions import Region
from gradlint.runtime.numerics.vectors import inner, norm

_PANELS = (1, 2, 4, 8, 16)
_PROBES, _PROBES_OF_EXTRAS = 6, 2
_LONG = (
    LinePlan(1 / 2),
    LinePlan(1 / 8, is_cautious=True),
    LinePlan(2),
    LinePlan(1 / 2, is_cautious=True),
)
# Short lines meet fewer kinks, and are tried first where the dtype allows.
_PLANS = {
    torch.float64: (LinePlan(2**-10), LinePlan(2**-12, is_cautious=True), *_LONG),
    torch.float32: (LinePlan(2**-5), LinePlan(2**-7, is_cautious=True), *_LONG),
}


def judge_region(function: Differentiable, index: int, region: Region) -> Judgement:
    """A failure needs two lines. So does agreement, if a line yields only one number."""
    trials: dict[Agreement, list[Judgement]] = {result: [] for result in Agreement}
    agreeing, failing = trials[Agreement.AGREES], trials[Agreement.DISAGREES]
    unresolved = 0
    plans = _PLANS.get(function.precision, (*_LONG, LinePlan(2**-5)))
    for seed, plan in enumerate(_LONG if function.needs_long_steps else plans):
        try:
            if (line := draw_line(function, index, region, plan, seed)) is None:
                continue
            trial = _judge_line(line)
        except Undefined:
            continue
        trials[trial.result].append(trial)
        is_enough = line.is_rich or len(agreeing) > 1 or not (region.is_promised or failing)
        if trial.result is Agreement.BOTH_ZERO and not failing:
            return trial
        if trial.result is Agreement.AGREES and is_enough:
            return trial
        if len(failing) > 1:
            return failing[0]
        unresolved += trial.result is Agreement.NOISY and not line.is_resolved
        if unresolved > region.is_promised and not failing:
            break
    if agreeing and not failing:
        return agreeing[0]
    is_noisy = trials[Agreement.NOISY] and not (failing or trials[Agreement.KINKED])
    is_kinked = failing or trials[Agreement.KINKED]
    result = (
        Agreement.NOISY if is_noisy else Agreement.KINKED if is_kinked else Agreement.NOT_FINITE
    )
    return Judgement(result, function, [index], where=region.where)


@dataclass
class _Integral:
    """A line's claims and measurements: for random incoming gradients, and for an aligned one.

    Noise averages out of the aligned one, so it finds a wrong scale; but it finds little else.
    """

    random: Comparison
    aligned: Tensor
    claimed: float
    measured: float
    yardstick: float
    """The aligned measurement, had nothing in it cancelled."""
    random_error: float = math.inf
    aligned_error: float = math.inf
    """What the last refinement of the quadrature changed."""

    @property
    def aligned_gap(self) -> float:
        return abs(self.claimed - self.measured)

    @property
    def gap(self) -> float:
        """The larger of the two, relative."""
        if not self.random.size:
            return math.inf if self.random.gap else 0.0
        return max(self.random.gap / self.random.size, self.aligned_gap / self.yardstick)


def _integrate(line: Segment) -> _Integral:
    measurement, cotangent = line.measurement(), line.region.cotangent
    probes = _PROBES if line.is_rich and cotangent is None else _PROBES_OF_EXTRAS
    random = compare(line, measurement, probes)
    slope = measurement.slopes[0]
    aligned = slope if cotangent is None else cotangent.sign() * (line.weights != 0)
    claimed = 0.0
    if line.size:
        claimed = inner(line.vjp(aligned * line.weights)[line.index], line.span)
    terms = aligned * slope
    return _Integral(random, aligned, claimed, float(terms.sum()), float(terms.abs().sum()))


def _refine(line: Segment) -> _Integral | None:
    """With ever more nodes, until it agrees or has settled. None if it does neither."""
    previous, allowance = None, line.region.allowance
    for line.panels in _PANELS:
        integral = _integrate(line)
        if not math.isfinite(integral.random.gap + integral.claimed):
            raise Undefined
        # An error of the quadrature may cancel a fault in one number, but not in several.
        if integral.gap <= allowance and line.is_rich:
            return integral
        if previous is not None:
            pairs = zip(integral.random.claimed, previous.random.claimed, strict=True)
            integral.random_error = rms([now - before for now, before in pairs])
            integral.aligned_error = abs(integral.claimed - previous.claimed)
            is_settled = (
                integral.random_error <= max(integral.random.gap, allowance * line.size) / 4
            )
            # A gradient may jump between the nodes, as where ranks swap, unseen by either rule.
            is_hidden = allowance < integral.gap < 1 / line.panels and line.panels < _PANELS[-1]
            if is_settled and not (is_hidden and line.is_resolved):
                return integral
        previous = integral
    return None


def _judge_line(line: Segment) -> Judgement:
    function, index = line.function, line.index
    unsettled = Agreement.KINKED if line.is_resolved else Agreement.NOISY
    judgement = Judgement(unsettled, function, [index], where=line.region.where)
    integral, jumps = _refine(line), None
    if integral is None or integral.gap > line.region.allowance:
        # The integral of a gradient knows nothing of jumps, so outputs that have any are left out.
        jumps = jumps_along(function, index, line.span, line.ulps)
        counted, before = int((line.weights * line.change).count_nonzero()), line.weights
        # Without the large jumps, smaller ones stand out.
        while (is_jumpy := jumps * line.weights > tolerances.JUMP * line.yardsticks()).any():
            line.weights = line.weights * ~is_jumpy
        if line.weights is not before:
            kept = int((line.weights * line.change).count_nonzero())
            line.is_resolved &= kept >= tolerances.MIN_COMPARED * counted
            integral = _refine(line) if line.weights.any() else None
    if integral is None:
        return judgement
    judgement.comparison = integral.random
    if jumps is not None and _is_wrong(line, integral, jumps):
        judgement.result, judgement.factor = Agreement.DISAGREES, _factor(line, integral)
    elif not line.size and not integral.gap:
        judgement.result = Agreement.BOTH_ZERO
    elif line.is_resolved and integral.gap <= line.region.allowance:
        judgement.result, judgement.resolutions = Agreement.AGREES, {index: _bound(line, integral)}
    else:
        judgement.result = Agreement.NOISY
    return judgement


def _bound(line: Segment, integral: _Integral) -> float:
    """An error that was any larger would have left a larger gap."""
    if line.is_rich:
        bound = integral.gap * tolerances.RESOLUTION / tolerances.LINE_GAP
    else:
        bound = integral.gap + line.rounding + integral.aligned_error / integral.yardstick
    return max(bound, tolerances.FINEST_LINE)


def _is_wrong(line: Segment, integral: _Integral, jumps: Tensor) -> bool:
    """Whether the gap is more than rounding, jumps and the quadrature account for."""
    function, random, aligned = line.function, integral.random, integral.aligned
    is_far = line.length > tolerances.NEAR
    # Far away, a forward may saturate at a guard that backward rightly knows nothing of.
    if is_far and not line.is_resolved and rms(random.claimed) > rms(random.measured):
        return False
    allowance = line.region.allowance * max(1.0, line.length / tolerances.NEAR)
    allowance = min(allowance, tolerances.FAR_GAP)
    jumps, rounding = jumps * line.weights, line.ulps * line.weights / math.sqrt(6)
    wobble = tolerances.NOISE_MARGIN * backward_noise(function, line.index, random.cotangents[0])
    dust = _dust(line, random)
    noise = tolerances.NOISE_MARGIN * norm(rounding) + 2 * norm(jumps) + integral.random_error
    noise += wobble * random.size + dust * norm(line.span)
    random.tolerance = max(allowance * random.size, noise)
    noise = tolerances.NOISE_MARGIN * norm(aligned * rounding) + norm(rounding) ** 2 * line.is_rich
    noise += 1.5 * float((aligned.abs() * jumps).sum()) + integral.aligned_error
    noise += dust * float(line.span.abs().sum() * aligned.abs().max()) / 4
    is_scaled = integral.aligned_gap > max(allowance * integral.yardstick, noise)
    if is_scaled and not (random.disagrees and line.is_rich):
        random.aligned_gap = integral.aligned_gap / max(integral.yardstick, abs(integral.claimed))
    return (random.disagrees and (line.is_rich or not line.size)) or is_scaled


def _dust(line: Segment, random: Comparison) -> float:
    """What terms that should cancel leave in an element, in proportion to the typical one."""
    if line.region.cotangent is not None:
        claims = [random.vjps[0][line.index]]
    else:
        claims = [line.function.claim(i) for i in ([line.index] if line.size else line.points)]
    typical = max(magnitude(g) / math.sqrt(g.numel() or 1) if g is not None else 0 for g in claims)
    return max(torch.finfo(line.precision).eps, tolerances.APPROXIMATE) * typical


def _factor(line: Segment, integral: _Integral) -> float | None:
    """The ratio of claimed to true gradient, if it accounts for most of the gap."""
    if line.region.cotangent is not None or not (line.is_resolved and integral.measured):
        return None
    factor, random = integral.claimed / integral.measured, integral.random
    rest = random.gap_of(random.claimed, factor)
    is_all = rest <= min(random.gap / 2, abs(factor) * tolerances.RESOLUTION * random.size)
    return float(f"{factor:.3g}") if is_all and factor else None
