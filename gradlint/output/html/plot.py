"""The plots of the gradient that backward claimed against the measured one, and of their ratio."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

from gradlint.core.findings import Finding, Severity
from gradlint.output.html.markup import Content, prose, tag
from gradlint.output.html.plot_caption import details, headline
from gradlint.output.html.scales import Linear, Scale, SignedLog

_LEFT, _TOP, _WIDTH = 66, 8, 220
_HEIGHT, _RATIO_HEIGHT = 170, 100
_LOPSIDED = 20
"""Beyond this ratio, the points would seem to lie on an axis."""

Pair = Sequence[float]
"""Measured, and claimed."""


@dataclass(frozen=True)
class _Panel:
    across: Scale
    up: Scale
    height: int

    def x(self, value: float) -> float:
        return _LEFT + _WIDTH * self.across.share(value)

    def y(self, value: float) -> float:
        return _TOP + self.height * (1 - self.up.share(value))

    def dots(self, classes: str, pairs: Sequence[Pair], radius: float = 2.6) -> Content:
        return (tag("circle", classes, cx=self.x(x), cy=self.y(y), r=radius) for x, y in pairs)

    def drawing(self, across: str, up: str, *content: Content) -> Element:
        bottom, middle = _TOP + self.height, _TOP + self.height / 2
        return tag(
            "svg",
            "",
            tag("rect", "frame", x=_LEFT, y=_TOP, width=_WIDTH, height=self.height),
            self._ticks(),
            tag("text", "axis", across, x=_LEFT + _WIDTH / 2, y=bottom + 32),
            tag("text", "axis", up, x=-middle, y=12, transform="rotate(-90)"),
            content,
            viewBox=f"0 0 {_LEFT + _WIDTH + 14} {bottom + 40}",
            role="img",
            aria_label=f"{up} against {across}",
        )

    def _ticks(self) -> Iterator[Element]:
        bottom = _TOP + self.height
        for tick, label in self.across.ticks().items():
            yield tag("path", "grid", d=f"M{self.x(tick):.1f} {_TOP}V{bottom}")
            yield tag("text", "", label, x=self.x(tick), y=bottom + 15, text_anchor="middle")
        for tick, label in self.up.ticks().items():
            yield tag("path", "grid", d=f"M{_LEFT} {self.y(tick):.1f}h{_WIDTH}")
            yield tag("text", "", label, x=_LEFT - 6, y=self.y(tick) + 4, text_anchor="end")


def plot(finding: Finding) -> Element | None:
    evidence = finding.evidence
    samples: Sequence[Pair] = evidence.get("samples", ())
    finite = [pair for pair in samples if _is_finite(pair)]
    if not finite:
        # A finding about parameters compares no gradients, so nobody misses its plot.
        is_traced_failure = "step" in evidence and not finding.extent.parameters
        if not is_traced_failure or finding.severity is Severity.NOTE:
            return None
        why = "its samples are not finite" if samples else "this finding has no sampled elements"
        absence = f"No plot of claimed against measured gradient: {why}."
        return tag("p", "no-plot", " ".join([absence, *details(finding, 0)]))
    element = evidence.get("worst_element")
    worst = [(element["measured"], element["claimed"])] if element else []
    caption = [
        tag("p", "pattern", prose(pattern)) if (pattern := headline(evidence)) else None,
        (tag("p", "", prose(text)) for text in details(finding, len(finite))),
    ]
    scatter = _scatter(finite, [pair for pair in worst if _is_finite(pair)])
    return tag("figure", "plot", scatter, _ratios(evidence), tag("figcaption", "", caption))


def _is_finite(pair: Sequence[object]) -> bool:
    return all(isinstance(value, int | float) and math.isfinite(value) for value in pair)


def _scatter(samples: Sequence[Pair], worst: Sequence[Pair]) -> Element:
    """The axes share a scale, so that a right gradient lies on the diagonal, if they can."""
    measured, claimed = ([0.0, *side] for side in zip(*samples, *worst, strict=True))
    small, large = sorted(max(map(abs, side)) for side in (measured, claimed))
    is_shared = not 0 < small < large / _LOPSIDED
    across, up = (measured + claimed,) * 2 if is_shared else (measured, claimed)
    panel = _Panel(Linear(across), Linear(up), _HEIGHT)
    # On its own scale, the line of a right gradient would pass for an axis.
    ends = "L".join(f"{panel.x(end):.1f} {panel.y(end):.1f}" for end in (min(up), max(up)))
    return panel.drawing(
        "measured",
        "claimed" if is_shared else "claimed, on its own scale",
        tag("path", "diagonal", d=f"M{ends}") if is_shared else None,
        panel.dots("sample", samples),
        panel.dots("worst", worst, 7),
    )


def _ratios(evidence: Mapping[str, Any]) -> Element | None:
    ratios = evidence.get("ratios", {})
    indices = ratios.get("indices")
    places = indices or [measured for measured, _ in evidence["samples"]]
    pairs = [p for p in zip(places, ratios.get("values", ()), strict=False) if _is_finite(p)]
    if not pairs:
        return None
    across, values = zip(*pairs, strict=True)
    up = _ratio_scale(values, is_patterned=ratios["pattern"] != "none")
    panel = _Panel(Linear(across, is_whole=bool(indices)), up, _RATIO_HEIGHT)
    return panel.drawing(
        f"index along axis {ratios['axes'][0]}" if indices else "measured",
        "claimed / measured",
        tag("path", "diagonal", d=f"M{_LEFT} {panel.y(1):.1f}h{_WIDTH}"),
        panel.dots("ratio", pairs),
    )


def _ratio_scale(ratios: Sequence[float], *, is_patterned: bool) -> Scale:
    """An axis that always includes 1, and on which a tiny factor stands clear of zero."""
    sizes = [abs(ratio) for ratio in ratios if ratio] or [1.0]
    is_lopsided = not 1 / _LOPSIDED < statistics.median_low(sizes) < _LOPSIDED
    is_lopsided |= is_patterned and max(sizes) > _LOPSIDED * min(sizes)
    return SignedLog([1.0, *ratios]) if is_lopsided else Linear([1.0, *ratios])
