"""Draws gradient sizes on one logarithmic scale: a line over the steps, or a bar for one step."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from gradlint.output.html.markup import tag
from gradlint.results.sizes import MAX_SPANS, SizeHistory, SizeMark, StepSpan

_WIDTH, _HEIGHT, _PAD = 300, 100, 6
_MARKS = {
    SizeMark.NOT_FINITE: ("bad", 0),
    SizeMark.OVERFLOW: ("overflow", 0),
    SizeMark.ZERO: ("zero", 85),
}
"""The class of each one's box, and where its top is."""


class Chart:
    def __init__(self, histories: Sequence[SizeHistory]) -> None:
        spans = [span for history in histories for span in history.spans]
        self._first, self._last = min(s.first for s in spans), max(s.last for s in spans)
        sizes = [size for span in spans if span.high for size in (span.low, span.high)] or [1.0]
        self._low = math.ceil(math.log10(min(sizes))) - 1
        self._high = math.floor(math.log10(max(sizes))) + 1

    @property
    def legend(self) -> str:
        scale = f"on one logarithmic scale, from 1e{self._low} to 1e{self._high}"
        if self._first == self._last:
            return f"The bars are of step {self._first:,}, {scale}."
        return (
            f"The lines are {scale}. A band holds the least and the most of several steps or "
            "layers. Red is NaN or Inf, grey the same under a loss scaler, and amber zero."
        )

    def axis(self) -> Element:
        ends = [f"step {self._first:,}", f"step {self._last:,}"]
        if self._first == self._last:
            ends = [f"1e{self._low}", f"1e{self._high}"]
        return tag("span", "chart", (tag("small", "", end) for end in ends))

    def of(self, histories: Sequence[SizeHistory]) -> Element:
        spans = histories[0].spans if len(histories) == 1 else self._pooled(histories)
        if self._first == self._last:
            return tag("span", "chart", map(self._bar, spans))
        runs = (list(run) for is_drawn, run in itertools.groupby(spans, _has_size) if is_drawn)
        return tag(
            "svg",
            "chart",
            self._marks(spans),
            tag("path", d="".join(map(self._band, runs))),
            viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
            preserveAspectRatio="none",
        )

    def _pooled(self, histories: Sequence[SizeHistory]) -> list[StepSpan]:
        spans = sorted((s for history in histories for s in history.spans), key=lambda s: s.last)
        slots = itertools.groupby(spans, lambda span: self._x(span.last) * MAX_SPANS // _WIDTH)
        return [functools.reduce(StepSpan.joined, slot) for _, slot in slots]

    def _bar(self, span: StepSpan) -> Element | None:
        width = f"width:{100 * self._share(span.high):.0f}%" if span.high else ""
        return tag("i", style=width) if width else None

    def _band(self, spans: Sequence[StepSpan]) -> str:
        """There along the largest sizes, and back along the least."""
        places = [self._x((span.first + span.last) / 2) for span in spans]
        upper = [f"{x} {self._y(span.high)}" for x, span in zip(places, spans, strict=True)]
        lower = [f"{x} {self._y(span.low)}" for x, span in zip(places, spans, strict=True)]
        return f"M{' '.join(upper + lower[::-1])}Z"

    def _marks(self, spans: Sequence[StepSpan]) -> Iterator[Element]:
        for mark, (name, top) in _MARKS.items():
            flagged = [(span.marks & mark, span) for span in spans]
            for is_marked, run in itertools.groupby(flagged, lambda pair: pair[0]):
                if is_marked:
                    marked = [span for _, span in run]
                    left, right = self._x(marked[0].first) - _PAD, self._x(marked[-1].last) + _PAD
                    yield tag("rect", name, x=left, y=top, width=right - left, height=_HEIGHT - top)

    def _share(self, size: float) -> float:
        return (math.log10(size) - self._low) / (self._high - self._low)

    def _x(self, step: float) -> int:
        share = (step - self._first) / (self._last - self._first or 1)
        return round(_PAD + share * (_WIDTH - 2 * _PAD))

    def _y(self, size: float) -> int:
        return round(_HEIGHT - _PAD - self._share(size) * (_HEIGHT - 2 * _PAD))


def _has_size(span: StepSpan) -> bool:
    return span.high > 0
