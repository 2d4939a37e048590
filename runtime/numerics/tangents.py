"""Holds a claimed `J u` against finite differences, or against what backward claims."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.comparison import rms
from gradlint.runtime.numerics.differences import Measurement, measure_thoroughly
from gradlint.runtime.numerics.differentiable import Differentiable, Points, Undefined
from gradlint.runtime.numerics.judgement import Agreement
from gradlint.runtime.numerics.step_search import steps_for
from gradlint.runtime.numerics.vectors import inner, norm, random_vector

_F = TypeVar("_F", bound=Differentiable)
_PROBES = 3


@dataclass(frozen=True)
class TangentGap:
    relative: float
    factor: float | None = None
    is_flat: bool = False
    """The true derivative is zero."""


def adjoint_gap(function: _F, push: Callable[[_F, Points], Tensor], index: int) -> float:
    """Between `<v, jvp(u)>` and `<vjp(v), u>`. Infinite if either is not finite."""
    directions = [function.direction(index, seed) for seed in (31, 32)]
    tangents = [push(function, {index: direction}) for direction in directions]
    pushed, pulled = [], []
    for seed in range(33, 33 + _PROBES):
        cotangent = random_vector(len(tangents[0]), tangents[0].device, seed)
        cotangent *= function.gain_for(cotangent)
        pushed += [inner(tangent, cotangent) for tangent in tangents]
        gradient = function.vjp(cotangent)[index]
        pulled += [inner(gradient, direction) for direction in directions]
    gap = rms([a - b for a, b in zip(pushed, pulled, strict=True)])
    return gap / (max(rms(pushed), rms(pulled)) or 1.0) if math.isfinite(gap) else math.inf


def judge_tangents(
    function: _F, push: Callable[[_F, Points], Tensor], index: int, allowance: float
) -> tuple[Agreement, TangentGap]:
    """One step that agrees settles it. A failure needs two that disagree alike."""
    failures: list[TangentGap] = []
    for step in steps_for(function, index):
        try:
            measurement = measure_thoroughly(function, [index], step)
        except Undefined:
            continue
        if measurement.compared < tolerances.MIN_COMPARED:
            continue
        claims = [push(function, direction) for direction in measurement.directions]
        result, gap = _compare(measurement, claims, allowance)
        if result is Agreement.AGREES and all(gap.relative < f.relative / 2 for f in failures):
            return result, gap
        if result is Agreement.DISAGREES:
            if any(0.7 < each.relative / gap.relative < 1.4 for each in failures):
                return result, gap
            failures.append(gap)
    return Agreement.NOISY, TangentGap(math.inf)


def _compare(
    measurement: Measurement, claims: list[Tensor], allowance: float
) -> tuple[Agreement, TangentGap]:
    assert measurement.weights is not None
    weights = measurement.weights.repeat(len(claims))
    true = torch.cat(measurement.slopes)
    claimed = torch.where(weights > 0, torch.cat(claims) * weights, 0)
    if not claimed.isfinite().all():
        return Agreement.NOT_FINITE, TangentGap(math.inf)
    error, size = (claimed - true).abs(), max(norm(true), norm(claimed))
    noise = tolerances.NOISE_MARGIN * measurement.noise * math.sqrt(len(claims))
    if size <= noise:
        is_void = noise <= tolerances.NEGLIGIBLE_SLOPE or not size
        return Agreement.AGREES if is_void else Agreement.NOISY, TangentGap(0.0, is_flat=True)
    local = true.abs().clamp(min=size / math.sqrt(len(true)))
    is_diffuse = bool((error <= noise + tolerances.DIFFUSE * allowance * local).all())
    if norm(error) <= noise + allowance * size * is_diffuse:
        resolution = noise / size + allowance
        is_fine = noise / size <= tolerances.RESOLUTION / 2
        return Agreement.AGREES if is_fine else Agreement.NOISY, TangentGap(resolution)
    if norm(true) <= noise:
        return Agreement.DISAGREES, TangentGap(1.0, is_flat=True)
    factor = float(claimed @ true) / norm(true) ** 2
    fits = norm(claimed - factor * true) <= abs(factor) * (noise + allowance * norm(true) / 10)
    return Agreement.DISAGREES, TangentGap(norm(error) / size, factor if fits else None)
