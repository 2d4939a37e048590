"""Draws gradient sizes on a logarithmic scale: a line over the steps, or a bar for one step."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

from gradlint.output.html.markup import Content, tag
from gradlint.results.sizes import MAX_SPANS, SizeHistory, SizeMark, StepSpan

_SIDE, _PAD = 1000, 20
"""The side and padding of the square that the chart is drawn in. The style sheet stretches it."""
_NARROWEST_MARK = 8
_MARKS = {
    SizeMark.NOT_FINITE: ("bad", 0),
    SizeMark.OVERFLOW: ("overflow", 0),
    SizeMark.ZERO: ("zero", 850),
}
"""The class of each one's box, and where its top is."""


class Chart:
    """Axes that several drawings share."""

    def __init__(self, histories: Iterable[SizeHistory], steps: range) -> None:
        self._first, self._last = steps[0], steps[-1]
        spans = [span for history in histories for span in _within(history.spans, steps)]
        sizes = [size for span in spans if span.high for size in (span.low, span.high)] or [1.0]
        self._low = math.ceil(math.log10(min(sizes))) - 1
        self._high = math.floor(math.log10(max(sizes))) + 1
        self.steps = steps

    @property
    def decades(self) -> int:
        return self._high - self._low

    @property
    def scale(self) -> str:
        return f"one logarithmic scale, from 1e{self._low} to 1e{self._high}"

    def axis(self) -> Element:
        ends = [f"step {self._first:,}", f"step {self._last:,}"]
        if self._first == self._last:
            ends = [f"1e{self._low}", f"1e{self._high}"]
        return tag("span", "chart", (tag("small", "", end) for end in ends))

    def small(self, histories: Sequence[SizeHistory]) -> Element:
        """One band for all of the layers."""
        spans = histories[0].spans if len(histories) == 1 else self._pooled(histories)
        if self._first == self._last:
            return tag("span", "chart", map(self._bar, spans))
        return _drawing("chart", self._marks(spans), self._line(spans))

    def tall(
        self, histories: Sequence[SizeHistory], height: int, marked_step: int | None = None
    ) -> Element:
        """A line for each layer, `height` pixels tall, with the powers of ten at its side."""
        stride = math.ceil(self.decades / (height // 28))
        powers = [n for n in range(self._low, self._high + 1) if n % stride == 0]
        grid = [tag("line", "grid", x2=_SIDE, y1=self._y(n), y2=self._y(n)) for n in powers]
        labels = [tag("small", "", f"1e{n}", style=f"top:{self._y(n) / _SIDE:.1%}") for n in powers]
        if marked_step is not None:
            x = self._x(marked_step)
            grid.append(tag("line", "marker", x1=x, x2=x, y2=_SIDE))
        series = [_within(history.spans, self.steps) for history in histories]
        drawing = _drawing("", grid, map(self._marks, series), map(self._line, series))
        return tag("div", "chart tall", labels, drawing, style=f"height:{height}px")

    def _pooled(self, histories: Sequence[SizeHistory]) -> list[StepSpan]:
        """The least and the most of any layer, in each of a few even stretches of the run."""
        width = math.ceil(len(self.steps) / MAX_SPANS)
        stretches: dict[int, list[StepSpan]] = {}
        for span in (span for history in histories for span in history.spans):
            first, last = ((step - self._first) // width for step in (span.first, span.last))
            for number in range(first, last + 1):
                stretches.setdefault(number, []).append(span)
        return [
            functools.reduce(StepSpan.joined, spans)._replace(first=steps[0], last=steps[-1])
            for number, spans in sorted(stretches.items())
            for steps in [self.steps[number * width :][:width]]
        ]

    def _bar(self, span: StepSpan) -> Element | None:
        if not span.high:
            return None
        return tag("i", style=f"width:{self._share(math.log10(span.high)):.0%}")

    def _line(self, spans: Sequence[StepSpan]) -> Element:
        runs = itertools.groupby(spans, lambda span: span.high > 0)
        return tag("path", d="".join(self._band(run) for has_size, run in runs if has_size))

    def _band(self, spans: Iterable[StepSpan]) -> str:
        """There along the largest sizes, and back along the least."""
        edges = [(self._x(step), span) for span in spans for step in sorted({*span[:2]})]
        upper = [f"{x} {self._y(math.log10(span.high))}" for x, span in edges]
        lower = [f"{x} {self._y(math.log10(span.low))}" for x, span in edges]
        return f"M{' '.join(upper + lower[::-1])}Z"

    def _marks(self, spans: Sequence[StepSpan]) -> Iterator[Element]:
        """A box begins half a step before its first sample, so it covers no earlier one."""
        for mark, (name, top) in _MARKS.items():
            flagged = [(span.marks & mark, span) for span in spans]
            for is_marked, run in itertools.groupby(flagged, lambda pair: pair[0]):
                if is_marked:
                    marked = [span for _, span in run]
                    left, right = self._x(marked[0].first - 0.5), self._x(marked[-1].last + 0.5)
                    width = max(right - left, _NARROWEST_MARK)
                    yield tag("rect", name, x=left, y=top, width=width, height=_SIDE - top)

    def _share(self, power: float) -> float:
        return (power - self._low) / self.decades

    def _x(self, step: float) -> int:
        share = (step - self._first) / (self._last - self._first or 1)
        return min(max(round(_PAD + share * (_SIDE - 2 * _PAD)), 0), _SIDE)

    def _y(self, power: float) -> int:
        return round(_SIDE - _PAD - self._share(power) * (_SIDE - 2 * _PAD))


def steps_of(histories: Iterable[SizeHistory]) -> range:
    """From the first step that was measured to the last."""
    spans = [span for history in histories for span in history.spans]
    return range(min(span.first for span in spans), max(span.last for span in spans) + 1)


def size_text(size: float) -> str:
    return "NaN" if math.isnan(size) else "Inf" if math.isinf(size) else f"{size:.2g}"


def _within(spans: Iterable[StepSpan], steps: range) -> list[StepSpan]:
    return [
        span._replace(first=max(span.first, steps[0]), last=min(span.last, steps[-1]))
        for span in spans
        if span.last >= steps[0] and span.first <= steps[-1]
    ]


def _drawing(classes: str, *content: Content) -> Element:
    box = f"0 0 {_SIDE} {_SIDE}"
    return tag("svg", classes, content, viewBox=box, preserveAspectRatio="none")
