"""The plot of the gradient that backward claimed against the one that was measured."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from gradlint.findings import Finding, Severity
from gradlint.output.html.markup import tag
from gradlint.output.text import counted

_LEFT, _TOP, _SIDE = 62, 8, 220
_BOTTOM = _TOP + _SIDE
_MARGIN = 0.08

Pair = Sequence[float]
"""Measured, and claimed."""


class _Scale:
    """Both axes share it, so that a right gradient lies on the diagonal."""

    def __init__(self, values: Sequence[float]) -> None:
        # In units of the peak, since the span of two huge values can overflow.
        self._peak = max(map(abs, values)) or 1.0
        low, high = min(0, *values) / self._peak, max(0, *values) / self._peak
        span = high - low or 1.0
        self._low, self._span = low - _MARGIN * span, (1 + 2 * _MARGIN) * span

    def x(self, value: float) -> float:
        return _LEFT + _SIDE * (value / self._peak - self._low) / self._span

    def y(self, value: float) -> float:
        return _BOTTOM - (self.x(value) - _LEFT)

    def ticks(self) -> list[float]:
        least = self._span / 5 * self._peak
        power = 10.0 ** math.floor(math.log10(least)) if least else 0.0
        step = next((power * m for m in (1, 2, 3, 5, 10) if power * m >= least), 0.0)
        multiples = {n * step for n in range(-5, 6)} - {0} | {0.0}
        return sorted(tick for tick in multiples if _LEFT <= self.x(tick) <= _LEFT + _SIDE)


def plot(finding: Finding) -> Element | None:
    evidence = finding.evidence
    samples: Sequence[Pair] = evidence.get("samples", ())
    finite = [pair for pair in samples if _is_finite(pair)]
    if not finite:
        is_traced_failure = "step" in evidence or "parameters" in evidence
        if not is_traced_failure or finding.severity is Severity.NOTE:
            return None
        why = "its samples are not finite" if samples else "this finding has no sampled elements"
        return tag("p", "no-plot", f"No plot of claimed against measured gradient: {why}.")
    element = evidence.get("worst_element")
    worst = [(element["measured"], element["claimed"])] if element else []
    worst = [pair for pair in worst if _is_finite(pair)]
    scale = _Scale([value for pair in (*finite, *worst) for value in pair])
    drawing = tag(
        "svg",
        "",
        _axes(scale),
        (tag("circle", "sample", cx=scale.x(m), cy=scale.y(c), r=2.6) for m, c in finite),
        (tag("circle", "worst", cx=scale.x(m), cy=scale.y(c), r=7) for m, c in worst),
        viewBox=f"0 0 {_LEFT + _SIDE + 18} {_BOTTOM + 40}",
        role="img",
        aria_label="Claimed against measured gradient",
    )
    caption = (tag("p", "", text) for text in _caption(evidence, len(finite), len(samples)))
    return tag("figure", "plot", drawing, tag("figcaption", "", caption))


def _is_finite(pair: Pair) -> bool:
    return all(isinstance(value, int | float) and math.isfinite(value) for value in pair)


def _axes(scale: _Scale) -> Iterator[Element]:
    right = _LEFT + _SIDE
    yield tag("rect", "frame", x=_LEFT, y=_TOP, width=_SIDE, height=_SIDE)
    for tick in scale.ticks():
        x, y = scale.x(tick), scale.y(tick)
        yield tag("path", "grid", d=f"M{x:.1f} {_TOP}V{_BOTTOM}M{_LEFT} {y:.1f}H{right}")
        yield tag("text", "", f"{tick:.3g}", x=x, y=_BOTTOM + 15, text_anchor="middle")
        yield tag("text", "", f"{tick:.3g}", x=_LEFT - 6, y=y + 4, text_anchor="end")
    yield tag("path", "diagonal", d=f"M{_LEFT} {_BOTTOM}L{right} {_TOP}")
    yield tag("text", "axis", "measured", x=_LEFT + _SIDE / 2, y=_BOTTOM + 34)
    yield tag("text", "axis", "claimed", x=-_TOP - _SIDE / 2, y=12, transform="rotate(-90)")


def _caption(evidence: Mapping[str, Any], shown: int, samples: int) -> Iterator[str]:
    of_input = f" of the gradient of {evidence['input']}" if evidence.get("input") else ""
    yield f"{counted(shown, 'element')}{of_input}. A right gradient lies on the dashed line."
    if shown < samples:
        yield f"Not finite, and left out: {samples - shown}."
    if element := evidence.get("worst_element"):
        values = f"claimed {element['claimed']:.4g}, measured {element['measured']:.4g}"
        yield f"Ringed, the worst at {element['index']}: {values}."
