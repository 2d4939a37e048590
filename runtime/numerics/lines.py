"""Long steps, for kernels whose rounding drowns short ones.

`<v, f(b) - f(a)>` is the integral of `<vjp(v), b - a>` from `a` to `b`, however far apart they are.
So backward is averaged along the line, and the step has no truncation error.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.differences import Measurement, StepSize
from gradlint.runtime.numerics.differentiable import Differentiable, Gradients, Points, Undefined
from gradlint.runtime.numerics.regions import FEW_OUTPUTS, Region
from gradlint.runtime.numerics.vectors import in_float64, norm, random_vector

_GAUSS_NODES = (0.5 - 0.5 / math.sqrt(3), 0.5 + 0.5 / math.sqrt(3))
_LONGEST_RANDOM = 2
_LONGEST = 2**14


@dataclass(frozen=True)
class LinePlan:
    length: float
    """Where the search begins, relative to each element's magnitude plus the typical one."""
    is_cautious: bool = False
    """Keep each element's sign, and stay within the range of the values."""


class Segment(Differentiable):
    """The function, with its backward averaged from its point to `end`."""

    def __init__(
        self, function: Differentiable, index: int, region: Region, end: Tensor, length: float
    ) -> None:
        super().__init__()
        self.function, self.index, self.region, self.length = function, index, region, length
        self.points, self.precision = function.points, function.precision
        self.panels = 1
        """Each has two Gauss-Legendre nodes."""
        start, centre, reached = (
            function.points[index],
            function.centre(),
            function.values({index: end}),
        )
        self.span = (in_float64(end) - in_float64(start)).nan_to_num_(0, 0, 0)
        is_used = centre.abs() < tolerances.MASK
        if not reached[is_used].isfinite().all():
            raise Undefined
        self.change = torch.where(is_used, reached - centre, 0)
        self.ulps = _ulps(function.output_sizes(), centre, reached).add_(function.stray(index))
        self.ulps.masked_fill_(~is_used, 0)
        self.weights = is_used.double()
        if region.outputs is not None:
            self.weights = torch.zeros_like(centre)
            self.weights[region.outputs] = is_used[region.outputs].double()
        if region.cotangent is not None:
            self.weights *= region.cotangent.abs()
        self.is_resolved = self._keep_measurable()

    def _keep_measurable(self) -> bool:
        """Leave out the outputs whose change is lost in their rounding."""
        change, ulps = self.change * self.weights, self.ulps * self.weights
        if not (size := norm(change)):
            return False
        is_kept = ulps <= tolerances.RESOLUTION * self.yardsticks()
        kept, rounding = norm(change[is_kept]), norm(ulps[is_kept & (change != 0)])
        is_resolved = kept >= tolerances.MOSTLY_COMPARED * size
        is_resolved &= rounding <= tolerances.LINE_ROUNDING * kept
        self.weights *= is_kept if is_resolved else change != 0
        return is_resolved

    def yardsticks(self) -> Tensor:
        """How much each weighted output changes, or the typical one if that is more."""
        change = (self.change * self.weights).abs_()
        return change.clamp_(
            min=norm(change) / math.sqrt(max(int(self.weights.count_nonzero()), 1))
        )

    @property
    def size(self) -> float:
        return norm(self.change * self.weights)

    @property
    def rounding(self) -> float:
        """The most by which rounding can have falsified the change."""
        return norm(self.ulps * self.weights) / self.size if self.size else math.inf

    @property
    def is_rich(self) -> bool:
        return int((self.change * self.weights).count_nonzero()) >= FEW_OUTPUTS

    def measurement(self) -> Measurement:
        step, slope = StepSize(self.length, kink=0.0), self.change * self.weights
        return Measurement(step, [{self.index: self.span}], [slope], self.weights, 0.0, 1.0)

    def point_at(self, share: float) -> Points:
        return self.function.moved({self.index: self.span}, share)

    def values(self, moved: Points) -> Tensor:
        return self.function.values(moved)

    def output_sizes(self) -> list[int]:
        return self.function.output_sizes()

    def vjp(self, cotangent: Tensor) -> Gradients:
        gain = self.function.gain_for(cotangent)
        nodes = [(n + node) / self.panels for n in range(self.panels) for node in _GAUSS_NODES]
        mean: Gradients = dict.fromkeys(self.points)
        for node in nodes:
            for index, part in self.function.at(self.point_at(node)).vjp(cotangent * gain).items():
                if part is not None:
                    part, total = in_float64(part) / (gain * len(nodes)), mean[index]
                    mean[index] = part if total is None else total.add_(part)
        return mean


def _ulps(sizes: list[int], first: Tensor, second: Tensor) -> Tensor:
    """The most that rounding adds to each difference. The values tell their own precision: a
    float32 result may have been a bfloat16 one."""
    parts = []
    for pair in zip(first.split(sizes), second.split(sizes), strict=True):
        both = torch.stack(pair).nan_to_num_(0, 0, 0)
        dtypes = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
        info = torch.finfo(next(d for d in dtypes if torch.equal(both.to(d).double(), both)))
        parts.append(both.abs_().clamp_(min=info.tiny).log2_().floor_().exp2_().mean(0) * info.eps)
    return torch.cat(parts)


def draw_line(
    function: Differentiable, index: int, region: Region, plan: LinePlan, seed: int
) -> Segment | None:
    """The shortest line whose change stands clear of rounding, or else the best that there is."""
    direction = _direction(function, index, region, plan, seed)
    best: Segment | None = None
    for is_guided in (False, True):
        # For one number, a second random line adds less than one along the claimed gradient.
        is_loss = sum(function.output_sizes()) < FEW_OUTPUTS
        if not is_guided and (region.cotangent is not None or (is_loss and seed % 2)):
            continue
        if is_guided:
            direction = _guided(function, index, region, direction, seed)
        for line in _lengthening(function, index, region, plan, direction, is_guided):
            if line.is_resolved:
                return line
            if best is None or line.rounding < best.rounding / 2:
                best = line
    return best


def _direction(
    function: Differentiable, index: int, region: Region, plan: LinePlan, seed: int
) -> Tensor:
    everywhere = function.direction(index, 50 + seed)
    if plan.is_cautious:
        relative = function.direction(index, 50 + seed, floor=0.0)
        everywhere = torch.where(function.points[index] == 0, everywhere, relative)
    direction = torch.zeros_like(everywhere, memory_format=torch.contiguous_format)
    direction[region.elements] = everywhere[region.elements]
    return function.constrain(index, direction)


def _guided(
    function: Differentiable, index: int, region: Region, direction: Tensor, seed: int
) -> Tensor:
    """The same magnitudes with the signs of the claimed gradient, so that the changes add up."""
    cotangent, centre = region.cotangent, function.centre()
    if cotangent is None:
        cotangent = torch.zeros_like(centre)
        chosen = region.outputs or slice(None)
        cotangent[chosen] = random_vector(len(centre), centre.device, 60 + seed)[chosen]
    claim = function.vjp(cotangent * function.gain_for(cotangent))[index]
    if claim is None:
        return direction
    signs = in_float64(claim).nan_to_num(0, 0, 0).sgn()
    return function.constrain(index, torch.where(signs == 0, direction, direction.abs() * signs))


def _lengthening(
    function: Differentiable,
    index: int,
    region: Region,
    plan: LinePlan,
    direction: Tensor,
    is_guided: bool,
) -> Iterator[Segment]:
    length = plan.length
    signs = [1, -1] if is_guided else [1]
    while signs and length <= (_LONGEST if is_guided else _LONGEST_RANDOM):
        for sign in list(signs):
            end = end_of(function.points[index], sign * length * direction, plan, length, is_guided)
            try:
                yield Segment(function, index, region, end, length)
            except Undefined:
                signs.remove(sign)
        length *= 2 if 1 / 8 <= length < 16 else 4


def end_of(point: Tensor, step: Tensor, plan: LinePlan, length: float, is_guided: bool) -> Tensor:
    """Rounded to the input's dtype. Values of one sign keep it: it may be their domain."""
    start = in_float64(point)
    end = start + step
    if point.is_complex():
        return end.to(point.dtype)
    low, high = (float(each) for each in start.nan_to_num(0).aminmax())
    if low * high >= 0 and (low or high):
        is_out = end * (low + high) < start * (low + high) / 4
        end = torch.where(is_out, start / 4 if is_guided else start - step, end)
    if plan.is_cautious and 1 / 8 <= length <= 1 and low < high:
        is_out = (end < low) | (end > high)
        end = torch.where(is_out & (not is_guided), start - step, end).clamp_(low, high)
    return end.to(point.dtype)
