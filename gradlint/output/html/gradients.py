"""The size of each layer's gradient over the steps. Layers that look ill come first, by name."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from gradlint.output.html.links import Links
from gradlint.output.html.markup import Content, section, tag
from gradlint.output.html.size_chart import Chart
from gradlint.output.html.symptoms import Symptom, remarks, symptom_of
from gradlint.results.graph import MAX_LAYERS, GraphSummary
from gradlint.results.sizes import SizeHistory

_ILL_OPEN, _ROWS_OPEN = 8, 30
_FEWEST_FOLDED = 3
_MOST_CHARTS = 400
"""With more layers, those inside a folded row have their numbers only."""
_INDEX = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")
_TITLE = "Gradient size by layer"
_LEAD = (
    "The root mean square of `.grad` after each backward pass: before clipping, without a "
    "`GradScaler`'s factor, and with all that has accumulated in it. A row covers a layer's own "
    "parameters, and not those of the layers inside it."
)
_ABSENT = (
    "Nothing was measured: no backward left a plain tensor in a `.grad`. "
    "`torch.autograd.grad` leaves none, and neither sharded gradients nor those of a backward "
    "that raised are read."
)


@dataclass(frozen=True)
class _Layer:
    path: str
    history: SizeHistory
    symptom: Symptom | None


def gradients_section(graph: GraphSummary, links: Links | None = None) -> Element:
    layers = [_Layer(path, each, symptom_of(each)) for path, each in graph.sizes.items()]
    if not any(layer.history.spans for layer in layers):
        return section("gradients", _TITLE, _ABSENT)
    chart = Chart([layer.history for layer in layers])
    lead = f"{_LEAD} {chart.legend}"
    if len(layers) >= MAX_LAYERS:
        lead += f" Beyond the first {MAX_LAYERS:,} layers, only zero, NaN and Inf are shown."
    has_charts = len(layers) <= _MOST_CHARTS
    well = _grouped([layer for layer in layers if layer.symptom is None])
    rows = [_group(name, group, chart, has_charts=has_charts) for name, group in well.items()]
    rest = rows[_ROWS_OPEN:]
    content: list[Content] = [
        tag("div", "size axis", tag("span", "label"), chart.axis(), tag("span", "range")),
        _ill(layers, chart, has_charts=has_charts),
        rows[:_ROWS_OPEN],
        _more("more", f"{len(rest):,} more", rest) if rest else None,
    ]
    return section("gradients", _TITLE, lead, tag("div", "card sizes", content))


def _ill(layers: Sequence[_Layer], chart: Chart, *, has_charts: bool) -> Iterator[Element]:
    """The earliest of each kind are in view, and the row that holds the others names the kind."""
    by_kind = defaultdict(list)
    for symptom, number in sorted((x.symptom, n) for n, x in enumerate(layers) if x.symptom):
        by_kind[symptom.kind, symptom.tone].append(layers[number])
    for (kind, tone), ill in by_kind.items():
        yield from (_row(layer, chart) for layer in ill[:_ILL_OPEN])
        if rest := [_row(layer, chart if has_charts else None) for layer in ill[_ILL_OPEN:]]:
            yield _more(f"more ill {tone}", f"{len(rest):,} more: {kind}", rest)


def _more(classes: str, title: str, rows: Sequence[Element]) -> Element:
    return tag("details", "", tag("summary", f"size {classes}", tag("b", "", title)), rows)


def _grouped(layers: Sequence[_Layer]) -> dict[str, list[_Layer]]:
    patterns = [_INDEX.sub("*", layer.path) for layer in layers]
    counts, groups = Counter(patterns), defaultdict(list)
    for layer, pattern in zip(layers, patterns, strict=True):
        groups[pattern if counts[pattern] >= _FEWEST_FOLDED else layer.path].append(layer)
    return groups


def _group(name: str, layers: Sequence[_Layer], chart: Chart, *, has_charts: bool) -> Element:
    if len(layers) == 1:
        return _row(layers[0], chart)
    ends = sorted((x.history.end.size, x.path) for x in layers if x.history.end)
    extremes = [
        tag("small", "", f"{word}, in layer {'.'.join(_INDEX.findall(path))}: {_size(size)}")
        for word, (size, path) in (("least", ends[0]), ("most", ends[-1]))
    ]
    count = tag("span", "copies", f"\xd7{len(layers)}")
    summary = tag(
        "summary",
        "size",
        tag("span", "label", tag("span", "mono", name), count),
        chart.of([layer.history for layer in layers]),
        tag("span", "range", extremes),
    )
    rows = (_row(layer, chart if has_charts else None) for layer in layers)
    return tag("details", "", summary, rows)


def _row(layer: _Layer, chart: Chart | None) -> Element:
    symptom = layer.symptom
    return tag(
        "div",
        f"size ill {symptom.tone}" if symptom else "size",
        tag("span", "label mono", layer.path),
        chart.of([layer.history]) if chart else None,
        tag(
            "span", "range", tag("b", "", symptom.text) if symptom else None, _range(layer.history)
        ),
    )


def _range(history: SizeHistory) -> Content:
    ends = sorted({each for each in (history.start, history.end) if each})
    numbers = " → ".join(_size(each.size) for each in ends)
    return [numbers, (tag("small", "", remark) for remark in remarks(history))]


def _size(size: float) -> str:
    return "NaN" if math.isnan(size) else "Inf" if math.isinf(size) else f"{size:.2g}"
