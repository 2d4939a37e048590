"""Measures single elements of a gradient, for one random incoming gradient."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.comparison import Comparison
from gradlint.runtime.numerics.differentiable import Differentiable, Undefined
from gradlint.runtime.numerics.lines import Segment
from gradlint.runtime.numerics.vectors import inner

_EXHAUSTIVE_UP_TO = 128
_FEW, _MANY = 8, 64
_NEIGHBOURS = 8
"""Along each axis."""
_BIAS = 3e-4
"""The relative error allowed in a measured slope. Less is allowed where the gap itself is small,
which this would otherwise hide."""
_SECONDS = 2.0
"""For all that is measured beyond the few."""


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    claimed: float
    measured: float
    noise: float
    """By how much `measured` may be off."""

    @property
    def error(self) -> float:
        return abs(self.claimed - self.measured)

    @property
    def is_wrong(self) -> bool:
        return self.error > self.noise

    @property
    def ratio(self) -> float | None:
        """None where the true gradient is too close to zero to divide by."""
        is_resolved = tolerances.RESOLUTION * abs(self.measured) > self.noise
        return self.claimed / self.measured + 0 if is_resolved else None


def elements_of(
    function: Differentiable, index: int, comparison: Comparison, *, many: bool = False
) -> list[Element]:
    """The worst first. `many` asks for enough of them to show a pattern.

    A small input is searched whole. In a large one, bisection follows the larger error, and the
    others are drawn at random.
    """
    if isinstance(comparison.function, Segment):
        return []  # Its rounding hides single elements.
    probe = _ElementProbe(function, index, comparison)
    if probe.count <= _EXHAUSTIVE_UP_TO:
        for position in range(probe.count):
            probe.measure(position)
        return probe.elements()
    generator = random.Random(0)
    drawn = probe.draw(generator)
    for position in (probe.bisect(), *drawn[:_FEW]):
        probe.measure(position)
    deadline = time.thread_time() + _SECONDS
    further = itertools.chain(drawn[_FEW:], probe.neighbours(generator)) if many else ()
    for position in itertools.takewhile(lambda _: time.thread_time() < deadline, further):
        # The fault stands, even if one more point lies outside the forward's domain.
        with contextlib.suppress(Undefined):
            probe.measure(position)
    return probe.elements()


class _ElementProbe:
    def __init__(self, function: Differentiable, index: int, comparison: Comparison) -> None:
        self._subject, self._index, self._comparison = function, index, comparison
        self._step = comparison.measurement.step.size
        self._cotangent = comparison.cotangents[0]
        self._gradient = comparison.vjps[0][index]
        self._direction = comparison.measurement.directions[0][index].contiguous()
        self.count = self._direction.numel()
        self._found: dict[int, Element | None] = {}

    def elements(self) -> list[Element]:
        return sorted(filter(None, self._found.values()), key=lambda element: -element.error)

    def draw(self, generator: random.Random) -> list[int]:
        """Picks elements at random.

        In a gradient that is mostly zero, every other pick is not zero.
        """
        drawn = generator.sample(range(self.count), _MANY)
        claims = None if self._gradient is None else self._gradient.to_dense()
        if claims is not None and 0 < 4 * int(claims.count_nonzero()) < self.count:
            places = claims.flatten().nonzero().flatten()
            chosen = generator.choices(range(len(places)), k=_MANY // 2)
            drawn[::2] = places[chosen].tolist()
        return drawn

    def neighbours(self, generator: random.Random) -> Iterator[int]:
        """Each differs from a wrong element along one axis. Random ones seldom share an index."""
        wrong = [p for p, e in self._found.items() if e and e.is_wrong and e.ratio is not None]
        shape, strides = self._direction.shape, self._direction.stride()
        axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
        for position in itertools.islice(itertools.cycle(wrong), _NEIGHBOURS * (len(axes) > 1)):
            for size, stride in axes:
                own = position // stride % size
                yield position + ((own + generator.randrange(1, size)) % size - own) * stride

    def _project(self, start: int, stop: int) -> tuple[float, float, float]:
        """When only these elements move: the claimed and the measured change, and its noise."""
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
        change = ahead - behind
        measured = inner(change, self._cotangent) / (self._step * (1 if is_fine else 2))
        # Outputs that did not move add no noise.
        share = max(int(change.count_nonzero()), 1) / len(change)
        noise = tolerances.NOISE_MARGIN * self._comparison.measurement.noise * math.sqrt(share)
        return inner(self._gradient, direction), measured, noise

    def bisect(self) -> int:
        start, stop = 0, self.count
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
        claimed, measured, _ = self._project(start, stop)
        return claimed - measured

    def measure(self, position: int) -> None:
        if position not in self._found:
            self._found[position] = self._element(position)

    def _element(self, position: int) -> Element | None:
        moved = complex(self._direction.view(-1)[position].item())
        length = math.copysign(abs(moved), moved.real)
        claimed, measured, noise = self._project(position, position + 1)
        if not (length and math.isfinite(claimed - measured)) or claimed == measured == 0:
            return None
        # The step has a bias too, most of all where the slope passes through zero.
        noise += tolerances.SLACK[torch.float64] * self._comparison.size / math.sqrt(self.count)
        noise += min(_BIAS, self._comparison.relative_gap / 100) * abs(measured)
        index = unravel(position, self._direction.shape)
        return Element(index, claimed / length, measured / length, noise / abs(length))


def unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        position, rest = divmod(position, size)
        index.append(rest)
    return tuple(reversed(index))
