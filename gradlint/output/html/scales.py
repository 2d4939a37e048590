"""Where a value lies on an axis, from 0 to 1, and which values the axis names."""

from __future__ import annotations

import math
from collections.abc import Sequence

_MARGIN = 0.08
_MOST_TICKS = 5


class Linear:
    def __init__(self, values: Sequence[float], *, is_whole: bool = False) -> None:
        """`is_whole`: only whole numbers are named."""
        # In units of the peak, since the span of two huge values can overflow.
        self._peak = max(map(abs, values)) or 1.0
        low, high = min(values) / self._peak, max(values) / self._peak
        if low == high:
            low, high = low - 0.5, high + 0.5
        self._low, self._span = low - _MARGIN * (high - low), (1 + 2 * _MARGIN) * (high - low)
        self._least_step = float(is_whole)

    def share(self, value: float) -> float:
        return (value / self._peak - self._low) / self._span

    def ticks(self) -> dict[float, str]:
        least = max(self._span / _MOST_TICKS * self._peak, self._least_step)
        power = 10.0 ** math.floor(math.log10(least)) if least else 0.0
        step = next((power * m for m in (1, 2, 5, 10) if power * m >= least), 0.0)
        if not 0 < step < math.inf:
            return {}
        first = math.ceil(self._low * (self._peak / step))
        ticks = (n * step for n in range(first, first + _MOST_TICKS + 1))
        return {tick: f"{tick:.7g}" for tick in ticks if 0 <= self.share(tick) <= 1}


class SignedLog:
    """Powers of ten on either side of zero, which keeps a place of its own."""

    def __init__(self, values: Sequence[float]) -> None:
        exponents = [math.log10(abs(value)) for value in values if value]
        lowest, self._highest = round(min(exponents)), round(max(exponents))
        sides = len({value > 0 for value in values if value})
        self._stride = math.ceil(sides * (self._highest - lowest + 2) / _MOST_TICKS)
        self._lowest = lowest - lowest % self._stride
        self._linear = Linear([0, *map(self._height, values)])

    def _height(self, value: float) -> float:
        above_zero = math.log10(abs(value)) - self._lowest + self._stride if value else 0.0
        return math.copysign(above_zero, value)

    def share(self, value: float) -> float:
        return self._linear.share(self._height(value))

    def ticks(self) -> dict[float, str]:
        powers = [float(f"1e{n}") for n in range(self._lowest, self._highest + 1, self._stride)]
        ticks = (0.0, *powers, *(-power for power in powers))
        return {tick: f"{tick:g}" for tick in ticks if 0 <= self.share(tick) <= 1}


Scale = Linear | SignedLog
