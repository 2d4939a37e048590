"""Describes a confirmed mismatch: its pattern, and the element that is worst."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.numerics.comparison import Comparison, compare
from gradlint.runtime.numerics.differentiable import Differentiable, Gradients
from gradlint.runtime.numerics.judgement import Judgement
from gradlint.runtime.numerics.lines import Segment
from gradlint.runtime.numerics.vectors import inner

_EXHAUSTIVE_UP_TO = 128
_SAMPLES = 8


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    claimed: float
    measured: float

    @property
    def error(self) -> float:
        return abs(self.claimed - self.measured)


@dataclass(frozen=True)
class Pattern:
    name: str
    factor: float | None = None
    other_input: int | None = None
    output: int | None = None


def pattern_of(judgement: Judgement, comparison: Comparison) -> Pattern:
    function, (index,) = comparison.function, judgement.indices
    point, gradients = function.points[index], [vjps[index] for vjps in comparison.vjps]
    for other, other_point in function.points.items():
        is_alike = other != index and other_point.shape == point.shape
        if is_alike and not comparison.is_flat and _agrees_with_input(comparison, other):
            return Pattern("swapped", other_input=other)
    first, second = gradients[:2]
    if first is None or second is None:
        return Pattern("none")
    if not any(comparison.claimed):
        return Pattern("zero")
    if comparison.is_flat:
        return Pattern("spurious")
    if (output := _ignored_output(function, index, comparison)) is not None:
        return Pattern("ignores-output", output=output)
    if judgement.factor is not None and point.numel() > 1:
        return _scaled(judgement.factor)
    if torch.equal(first.to_dense(), second.to_dense()):
        return Pattern("ignores-incoming")
    if judgement.factor is not None:
        return _scaled(judgement.factor)
    is_square = point.dim() >= 2 and point.shape[-1] == point.shape[-2]
    if is_square and comparison.would_agree(_transposed):
        return Pattern("transposed")
    if not compare(function, comparison.measurement, probes=2, shape=torch.abs).disagrees:
        return Pattern("sign-of-incoming")
    return Pattern("formula")


def _ignored_output(function: Differentiable, index: int, comparison: Comparison) -> int | None:
    """The first of the outputs whose gradient backward drops, if it is right for the others."""
    sizes = function.output_sizes()
    if not 1 < len(sizes) <= _SAMPLES:
        return None
    incoming = comparison.cotangents[0]
    owners = torch.repeat_interleave(torch.tensor(sizes, device=incoming.device))
    slopes = comparison.measurement.slopes[0].split(sizes)
    ignored = [
        n
        for n, slope in enumerate(slopes)
        if slope.any() and not magnitude(function.vjp(incoming * (owners == n))[index])
    ]
    if not ignored:
        return None
    is_read = ~torch.isin(owners, owners.new_tensor(ignored))
    others = compare(function, comparison.measurement, probes=2, shape=is_read.mul)
    return None if others.disagrees else ignored[0]


def _scaled(factor: float) -> Pattern:
    return Pattern("sign" if math.isclose(factor, -1, rel_tol=1e-2) else "factor", factor)


def _agrees_with_input(comparison: Comparison, other: int) -> bool:
    return comparison.would_agree(lambda vjps, _: vjps[other])


def _transposed(vjps: Gradients, index: int) -> Tensor | None:
    gradient = vjps[index]
    return None if gradient is None else gradient.to_dense().mT


def elements_of(function: Differentiable, index: int, comparison: Comparison) -> list[Element]:
    """Single elements of the gradient for one random incoming gradient, the worst first.

    A small input is searched whole. In a large one, bisection follows the larger error.
    """
    if isinstance(comparison.function, Segment):
        return []  # Its rounding hides single elements.
    probe = _ElementProbe(function, index, comparison)
    count = function.points[index].numel()
    if count <= _EXHAUSTIVE_UP_TO:
        positions = set(range(count))
    else:
        positions = {probe.bisect(), *range(0, count, count // _SAMPLES)}
    elements = [element for p in sorted(positions) if (element := probe.element(p)) is not None]
    return sorted(elements, key=lambda element: -element.error)


class _ElementProbe:
    def __init__(self, function: Differentiable, index: int, comparison: Comparison) -> None:
        self._subject, self._index = function, index
        self._step = comparison.measurement.step.size
        self._cotangent = comparison.cotangents[0]
        self._gradient = comparison.vjps[0][index]
        self._direction = comparison.measurement.directions[0][index].contiguous()

    def _project(self, start: int, stop: int) -> tuple[float, float]:
        """The claimed and the measured change when only these elements move."""
        function, index = self._subject, self._index
        direction = torch.zeros_like(self._direction)
        direction.view(-1)[start:stop] = self._direction.view(-1)[start:stop]
        direction = function.constrain(index, direction)
        displacement = {index: function.displacement(index, direction)}
        ahead = function.values(function.moved(displacement, self._step))
        # In float64, a small step on one side is precise enough, at half the cost.
        is_fine = function.precision is torch.float64 and self._step < 1e-6
        behind = (
            function.centre()
            if is_fine
            else function.values(function.moved(displacement, -self._step))
        )
        measured = inner(ahead - behind, self._cotangent) / (self._step * (1 if is_fine else 2))
        return inner(self._gradient, direction), measured

    def bisect(self) -> int:
        start, stop = 0, self._direction.numel()
        error = self._error(start, stop)
        while stop - start > 1:
            middle = (start + stop) // 2
            left = self._error(start, middle)
            if abs(left) >= abs(error - left):
                stop, error = middle, left
            else:
                start, error = middle, error - left
        return start

    def _error(self, start: int, stop: int) -> float:
        claimed, measured = self._project(start, stop)
        return claimed - measured

    def element(self, position: int) -> Element | None:
        moved = complex(self._direction.view(-1)[position].item())
        length = math.copysign(abs(moved), moved.real)
        claimed, measured = self._project(position, position + 1)
        if not (length and math.isfinite(claimed - measured)) or claimed == measured == 0:
            return None
        return Element(
            unravel(position, self._direction.shape), claimed / length, measured / length
        )


def unravel(position: int, shape: torch.Size) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        position, rest = divmod(position, size)
        index.append(rest)
    return tuple(reversed(index))
