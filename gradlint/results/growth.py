"""Whether a run's gradients exploded, and where that began."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradlint.results.sizes import Sample, SizeHistory, StepSpan

CURE = "lower the learning rate, warm it up for longer, or clip with `clip_grad_norm_`"
GROWN = 1e4
"""Times the first size. Healthy training moves a gradient by less."""
_GROWN_INTO_NAN = 100
"""The same for growth that goes on until a NaN or Inf, which may come before it gets far."""
_RAISED = 3
"""Times the usual size. Noise seldom keeps a gradient above that."""


@dataclass(frozen=True)
class Growth:
    """The unbroken rise of one layer's gradient to its peak."""

    layer: str
    usual: float
    """The size of the layer's gradient before the rise."""
    began: Sample
    peak: Sample
    subsided_at: int | None
    """About when it was back near its usual size, if ever."""


@dataclass(frozen=True)
class Explosion:
    growths: Sequence[Growth]
    """The earliest first, and of those that began in one step, the steepest."""
    first_bad: Sample | None
    """The run's first NaN or Inf, if the growth led to it."""

    @property
    def first(self) -> Growth:
        return self.growths[0]

    @property
    def highest(self) -> Growth:
        return max(self.growths, key=lambda growth: growth.peak.size)


def explosion_in(sizes: Mapping[str, SizeHistory]) -> Explosion | None:
    # A layer next to one that starts at zero has a tiny first gradient, which then grows by decades
    # in a healthy run. So the yardstick is the largest first size of any layer.
    start = max((each.start.size for each in sizes.values() if each.start), default=0.0)
    bad = min((each.first_bad for each in sizes.values() if each.first_bad), default=None)

    def leads_to_nan(growth: Growth) -> bool:
        return bad is not None and growth.began.step <= bad.step < (growth.subsided_at or math.inf)

    growths = [
        growth
        for layer, history in sizes.items()
        if (growth := _growth_of(layer, history))
        and growth.peak.size > start * (_GROWN_INTO_NAN if leads_to_nan(growth) else GROWN)
    ]
    growths.sort(key=lambda growth: (growth.began.step, growth.usual / growth.began.size))
    return Explosion(growths, bad if any(map(leads_to_nan, growths)) else None) if growths else None


def _growth_of(layer: str, history: SizeHistory) -> Growth | None:
    """None unless the peak is well above the layer's usual size."""
    if (peak := history.peak) is None:
        return None
    measured = [span for span in history.spans if span.high]
    before = [span for span in measured if span.last < peak.step]
    if not before or peak.size <= _RAISED * (usual := _usual(before)):
        return None
    # Each span that proves to be part of the rise lowers the estimate of what is usual.
    began, size = peak.step, peak.size
    while len(before) > 1 and before[-1].low > _RAISED * usual:
        span = before.pop()
        began, size, usual = span.first, span.low, min(usual, _usual(before))
    calm = before[-1]
    is_inexact = calm.last < began - 1 or (calm.first < calm.last and calm.high > _RAISED * usual)
    later = [span for span in measured if span.first > peak.step]
    subsided_at = next((span.first for span in later if span.low <= _RAISED * usual), None)
    return Growth(layer, usual, Sample(began, size, 0, is_inexact), peak, subsided_at)


def _usual(spans: Sequence[StepSpan]) -> float:
    """The median over the steps. A span is as large as its largest sample."""
    ordered = sorted(spans, key=lambda span: span.high)
    totals = list(itertools.accumulate(span.steps for span in ordered))
    return ordered[bisect.bisect_left(totals, totals[-1] / 2)].high
