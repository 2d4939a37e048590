"""Holds a backward's claims against a measurement: <vjp(v), u> against <v, J u>."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.differences import Measurement
from gradlint.runtime.numerics.differentiable import Differentiable, Gradients
from gradlint.runtime.numerics.vectors import inner, norm, random_vector


def rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))


@dataclass
class Comparison:
    function: Differentiable
    """Whose `vjp` made the claims."""
    measurement: Measurement
    cotangents: list[Tensor]
    vjps: list[Gradients]
    claimed: list[float]
    """One number for each pair of a cotangent and a direction."""
    measured: list[float]
    size: float
    """How large a measured number typically is."""
    tolerance: float
    contributions: dict[int, float]
    """Each input's share of the first claim."""
    aligned_gap: float | None = None
    """The relative gap under a chosen incoming gradient, where random ones did not show it."""

    @property
    def gap(self) -> float:
        return self.gap_of(self.claimed)

    def gap_of(self, claimed: Sequence[float], factor: float = 1.0) -> float:
        return rms([c - factor * m for c, m in zip(claimed, self.measured, strict=True)])

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.gap) and math.isfinite(self.tolerance)

    @property
    def disagrees(self) -> bool:
        return self.is_finite and self.gap > self.tolerance

    @property
    def relative_gap(self) -> float:
        return self.aligned_gap or self.gap / (max(self.size, rms(self.claimed)) or 1.0)

    @property
    def resolution(self) -> float:
        """The smallest relative error that would have shown."""
        return self.tolerance / self.size if self.size else math.inf

    @property
    def is_flat(self) -> bool:
        """The true derivative is zero, as far as can be told."""
        return self.size <= self.tolerance

    @property
    def factor(self) -> float | None:
        """The constant ratio of claimed to true gradient, if there is one."""
        if self.is_flat or not any(self.measured):
            return None
        pairs = list(zip(self.claimed, self.measured, strict=True))
        factor = math.fsum(c * m for c, m in pairs) / math.fsum(m * m for _, m in pairs)
        residual = self.gap_of(self.claimed, factor)
        fits = residual <= abs(factor) * self.tolerance and residual <= 0.5 * self.gap
        return factor if fits else None

    def would_agree(self, claim: Callable[[Gradients, int], Tensor | None]) -> bool:
        """Whether the gap closes if each input's gradient is replaced by `claim`."""
        claimed = [
            sum(inner(claim(vjps, index), value) for index, value in direction.items())
            for vjps in self.vjps
            for direction in self.measurement.directions
        ]
        return self.gap_of(claimed) <= self.tolerance


def compare(
    function: Differentiable,
    measurement: Measurement,
    probes: int,
    shape: Callable[[Tensor], Tensor] = lambda cotangent: cotangent,
) -> Comparison:
    """`shape` turns each random incoming gradient into the one to use."""
    slopes, weights = measurement.slopes, measurement.weights
    cotangents, vjps, claimed, measured = [], [], [], []
    contributions: dict[int, float] = {}
    for probe in range(probes):
        cotangent = shape(random_vector(len(slopes[0]), slopes[0].device, 2 * probe + 2))
        measured += [float(torch.dot(cotangent, slope)) for slope in slopes]
        cotangents.append(cotangent if weights is None else cotangent.mul_(weights))
        vjps.append(function.vjp(cotangents[-1]))
        for direction in measurement.directions:
            parts = {index: inner(vjps[-1][index], value) for index, value in direction.items()}
            contributions = contributions or parts
            claimed.append(sum(parts.values()))
    size = rms([norm(slope) for slope in slopes])
    tolerance = (
        tolerances.NOISE_MARGIN * measurement.noise
        + tolerances.SLACK.get(function.precision, 0.0) * size
    )
    if size <= tolerance:
        # Terms that should cancel leave dust in the claim, though the outputs never moved.
        reach = math.hypot(*(norm(value) for value in measurement.directions[0].values()))
        dust = (
            tolerances.FLOAT64_DUST
            if function.precision is torch.float64
            else torch.finfo(function.precision).eps
        )
        tolerance += dust * reach
    return Comparison(
        function, measurement, cotangents, vjps, claimed, measured, size, tolerance, contributions
    )
