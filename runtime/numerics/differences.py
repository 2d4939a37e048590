"""Measures a directional derivative by finite differences, together with its own error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.differentiable import Differentiable, Points
from gradlint.runtime.numerics.vectors import norm

_MAX_BALANCED_OUTPUTS = 16


@dataclass(frozen=True)
class StepSize:
    size: float
    """Relative to each element's magnitude plus `floor`."""
    kink: float
    """An output whose error exceeds this share of its slope is at a kink, and is left out."""
    floor: float | None = None
    """None stands for the tensor's typical magnitude."""


@dataclass
class Measurement:
    step: StepSize
    directions: list[dict[int, Tensor]]
    slopes: list[Tensor]
    """For each direction, the derivative of all outputs, times `weights`."""
    weights: Tensor | None
    """Zero for outputs that were left out; otherwise such that each output tensor counts."""
    noise: float
    """An upper estimate of the error in a random projection of a slope."""
    compared: float
    """The share of the outputs that were not at a kink."""


def measure_quickly(
    function: Differentiable, indices: Sequence[int], step: StepSize
) -> Measurement:
    """One direction and two more evaluations. Enough to show that all is well, in float64."""
    direction = {index: function.direction(index, 0, step.floor) for index in indices}
    slope, error = slope_and_bend(function, direction, step)
    noise = noise_of(function.precision, step, norm(error), norm(function.centre()))
    if noise <= step.kink * norm(slope) and len(function.output_sizes()) == 1:
        return Measurement(step, [direction], [slope], None, noise, 1.0)
    return _sifted(function, step, [direction], [slope], error.abs_().div_(2 * step.size))


def slope_and_bend(
    function: Differentiable, direction: Points, step: StepSize
) -> tuple[Tensor, Tensor]:
    """The central difference quotient, and the second difference."""
    displacement = _displacement(function, direction)
    ahead = function.values(function.moved(displacement, step.size))
    behind = function.values(function.moved(displacement, -step.size))
    slope = torch.sub(ahead, behind).div_(2 * step.size)
    return slope, torch.add(ahead, behind).sub_(function.centre(), alpha=2)


def noise_of(precision: torch.dtype, step: StepSize, bend: float, centre: float) -> float:
    """From their norms. Half the second difference bounds what a kink does to the slope."""
    return bend / (2 * step.size) + torch.finfo(precision).eps / step.size * centre


def measure_thoroughly(
    function: Differentiable, indices: Sequence[int], step: StepSize
) -> Measurement:
    """Five points along each of two directions. Sees rounding noise, jumps and hidden ties."""
    centre, size = function.centre(), step.size
    asked = [{i: function.direction(i, seed, step.floor) for i in indices} for seed in (0, 1)]
    directions, slopes, variance = [], [], torch.zeros_like(centre)
    for direction in asked:
        displacement = _displacement(function, direction)
        near, near_bend, near_span = _straddle(function, displacement, size)
        far, far_bend, far_span = _straddle(function, displacement, 2 * size)
        slopes.append((8 * near - far) / (12 * size))
        # Third and fourth differences vanish for a smooth function, which leaves its noise.
        variance += (far - 2 * near).square_() / 10 + (far_bend - 4 * near_bend).square_() / 70
        directions.append(
            {
                # Rounding moves a narrow input by other amounts than were asked for.
                i: (8 * near_span[i] - far_span[i]) / (12 * size) if i in near_span else value
                for i, value in direction.items()
            }
        )
    # The middle of three tied values moves smoothly along every line, yet not linearly.
    between = _displacement(function, {i: (asked[0][i] + asked[1][i]) / 2 for i in indices})
    change = _straddle(function, between, size)[0]
    variance += (change - size * (slopes[0] + slopes[1])).square_() / 3
    return _sifted(function, step, directions, slopes, variance.sqrt_().div_(size))


def _displacement(function: Differentiable, direction: Points) -> dict[int, Tensor]:
    return {index: function.displacement(index, value) for index, value in direction.items()}


def _straddle(
    function: Differentiable, displacement: Points, distance: float
) -> tuple[Tensor, Tensor, dict[int, Tensor]]:
    """The first and second difference across the point, and the span of each narrow input."""
    forth, back = function.moved(displacement, distance), function.moved(displacement, -distance)
    spans = {
        index: (forth[index].to(wanted.dtype) - back[index].to(wanted.dtype)).nan_to_num_(0, 0, 0)
        for index, wanted in displacement.items()
        if wanted.dtype != forth[index].dtype
    }
    ahead, behind = function.values(forth), function.values(back)
    return ahead - behind, torch.add(ahead, behind).sub_(function.centre(), alpha=2), spans


def _sifted(
    function: Differentiable,
    step: StepSize,
    directions: list[dict[int, Tensor]],
    slopes: list[Tensor],
    error: Tensor,
) -> Measurement:
    """Leave out the outputs at which no derivative can be measured, and weigh the rest."""
    rounding = function.centre().abs().mul_(torch.finfo(function.precision).eps / step.size / 2)
    steepness = slopes[0].abs().nan_to_num_(0, 0, 0)
    for slope in slopes[1:]:
        steepness = torch.maximum(steepness, slope.abs().nan_to_num_(0, 0, 0))
    typical = norm(steepness) / max(len(steepness), 1) ** 0.5
    # Beside an infinite or huge mask value no change can show, so it is neither kink nor proof.
    is_mask = ~(function.centre().abs() < (tolerances.MASK if 0 < typical < 1e2 else torch.inf))
    is_smooth = error <= steepness.add_(0.1 * typical).mul_(step.kink).add_(rounding, alpha=16)
    is_left_out = is_smooth.logical_not_().logical_or_(is_mask)
    measurable = len(error) - int(is_mask.count_nonzero())
    compared = (len(error) - int(is_left_out.count_nonzero())) / measurable if measurable else 0.0
    error = error.add_(rounding).masked_fill_(is_left_out, 0)
    slopes = [slope.masked_fill_(is_left_out, 0) for slope in slopes]
    weights = is_left_out.logical_not_().to(error.dtype)
    if 1 < len(sizes := function.output_sizes()) <= _MAX_BALANCED_OUTPUTS:
        _balance(sizes, weights, slopes[0], error)
        error.mul_(weights)
        slopes = [slope.mul_(weights) for slope in slopes]
    return Measurement(step, directions, slopes, weights, norm(error), compared)


def _balance(sizes: list[int], weights: Tensor, slope: Tensor, error: Tensor) -> None:
    """Scale the large outputs down, so that a small one cannot hide behind them."""
    parts = zip(slope.split(sizes), error.split(sizes), strict=True)
    strengths = [norm(part) + 1e3 * norm(noise) for part, noise in parts]
    weakest = max(min(strengths), 1e-3 * max(strengths))
    for part, strength in zip(weights.split(sizes), strengths, strict=True):
        part.mul_(weakest / strength if strength > weakest else 1.0)
