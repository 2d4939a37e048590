"""The size of each layer's gradient over the steps. Layers that look ill come first, by name."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from gradlint.output.html.links import Links
from gradlint.output.html.markup import Content, dotted, section, tag
from gradlint.output.html.size_chart import Chart, size_text, steps_of
from gradlint.output.html.symptoms import Symptom, remarks, symptom_of
from gradlint.results.graph import MAX_LAYERS, GraphSummary
from gradlint.results.growth import GROWN
from gradlint.results.sizes import SizeHistory

_ILL_OPEN, _ROWS_OPEN = 8, 30
_FEWEST_FOLDED = 3
_MOST_CHARTS = 400
"""With more layers, those inside a folded row have their numbers only."""
_PIXELS_PER_DECADE, _LOWEST, _TALLEST = 5, 84, 168
_INDEX = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")
_TITLE = "Gradient size by layer"
_LEAD = (
    "The root mean square of `.grad` after each backward pass: before clipping, without a "
    "`GradScaler`'s factor, and with all that has accumulated in it. A row covers a layer's own "
    "parameters, and not those of the layers inside it."
)
_COLOURS = (
    "A band holds the least and the most of several steps or layers. Red is NaN or Inf, grey the "
    "same under a loss scaler, and amber zero."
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

    @property
    def is_steep(self) -> bool:
        """Whether it is ill, and covers so many decades that it would flatten the others' lines."""
        least, most = self.history.least, self.history.peak
        return bool(self.symptom and least and most and most.size > GROWN * least.size)

    @property
    def index(self) -> str:
        return ".".join(_INDEX.findall(self.path))


def gradients_section(graph: GraphSummary, links: Links) -> Element:
    if not links.sizes:
        return section("gradients", _TITLE, _ABSENT)
    layers = [_Layer(path, each, symptom_of(each)) for path, each in links.sizes.items()]
    table = _Table(layers, links)
    lead = f"{_LEAD} {table.legend()}"
    if len(graph.sizes) >= MAX_LAYERS:
        lead += f" Beyond the first {MAX_LAYERS:,} layers, only zero, NaN and Inf are shown."
    return section("gradients", _TITLE, lead, tag("div", "card sizes", table.rows()))


class _Table:
    def __init__(self, layers: Sequence[_Layer], links: Links) -> None:
        self._layers, self._links = layers, links
        self._charts_all = len(layers) <= _MOST_CHARTS
        steps = steps_of(layer.history for layer in layers)
        self._level = Chart((x.history for x in layers if not x.is_steep), steps)
        self._steep = Chart((x.history for x in layers if x.is_steep), steps)

    def legend(self) -> str:
        chart = self._level
        if len(chart.steps) == 1:
            return f"The bars are of step {chart.steps[0]:,}, on {chart.scale}."
        if all(layer.is_steep for layer in self._layers):
            return f"The lines are on {self._steep.scale}. {_COLOURS}"
        but = ", but for the tall ones" * any(layer.is_steep for layer in self._layers)
        return f"The lines are on {chart.scale}{but}. {_COLOURS}"

    def rows(self) -> Content:
        well = _grouped([layer for layer in self._layers if layer.symptom is None])
        rows = [self._group(name, group) for name, group in well.items()]
        rest = rows[_ROWS_OPEN:]
        return [
            tag("div", "size axis", tag("span", "label"), self._level.axis(), tag("span", "range")),
            self._ill(),
            rows[:_ROWS_OPEN],
            _more("more", f"{len(rest):,} more", rest) if rest else None,
        ]

    def _ill(self) -> Iterator[Element]:
        """The earliest of each kind are in view, and the row that holds the others names it."""
        symptoms = [(layer.symptom, layer) for layer in self._layers if layer.symptom]
        by_kind = defaultdict(list)
        for symptom, layer in sorted(symptoms, key=lambda pair: (pair[0].rank, pair[0].step)):
            by_kind[symptom.kind, symptom.tone].append(layer)
        for (kind, tone), ill in by_kind.items():
            yield from map(self._row, ill[:_ILL_OPEN])
            if rest := [self._row(layer, is_folded=True) for layer in ill[_ILL_OPEN:]]:
                yield _more(f"more ill {tone}", f"{len(rest):,} more: {kind}", rest)

    def _group(self, name: str, layers: Sequence[_Layer]) -> Element:
        if len(layers) == 1:
            return self._row(layers[0])
        links = self._links
        samples = sorted(
            (sample.size, sample.step, layer.index)
            for layer in layers
            for sample in (layer.history.least, layer.history.peak)
            if sample
        )
        extremes = [
            tag("small", "", f"{word} {size_text(size)}: layer {index}, step {step:,}")
            for word, (size, step, index) in (("least", samples[0]), ("most", samples[-1]))
        ]
        label = [
            tag("span", "mono", dotted(name)),
            tag("span", "copies", f"\N{MULTIPLICATION SIGN}{len(layers)}"),
            links.codes(Counter(), {n for layer in layers for n in links.in_layer(layer.path)}),
            tag("small", "layers", ([links.to_layer(x.path, x.index), " "] for x in layers)),
        ]
        summary = tag(
            "summary",
            "size",
            tag("span", "label", label),
            self._level.small([layer.history for layer in layers]),
            tag("span", "range", extremes),
        )
        return tag("details", "", summary, (self._row(layer, is_folded=True) for layer in layers))

    def _row(self, layer: _Layer, *, is_folded: bool = False) -> Element:
        links, history, symptom = self._links, layer.history, layer.symptom
        ties = [links.to_layer(path) for path in sorted(history.tied_to) if path in links.sizes]
        label = [
            tag("span", "mono", dotted(layer.path)),
            links.codes(Counter(), links.in_layer(layer.path)),
            tag("small", "layers", "tied to", ([" ", tie] for tie in ties)) if ties else None,
        ]
        ends = sorted({each for each in (history.start, history.end) if each})
        figures = [
            tag("b", "", symptom.text) if symptom else None,
            " → ".join(size_text(each.size) for each in ends),
            (tag("small", "", remark) for remark in remarks(history)),
        ]
        return tag(
            "div",
            f"size ill {symptom.tone}" if symptom else "size",
            tag("span", "label", label),
            self._chart(layer) if self._charts_all or not is_folded else None,
            tag("span", "range", figures),
            id=links.layer_anchor(layer.path),
        )

    def _chart(self, layer: _Layer) -> Element:
        if not layer.is_steep:
            return self._level.small([layer.history])
        height = min(max(_PIXELS_PER_DECADE * self._steep.decades, _LOWEST), _TALLEST)
        return self._steep.tall([layer.history], height)


def _more(classes: str, title: str, rows: Sequence[Element]) -> Element:
    return tag("details", "", tag("summary", f"size {classes}", tag("b", "", title)), rows)


def _grouped(layers: Sequence[_Layer]) -> dict[str, list[_Layer]]:
    patterns = [_INDEX.sub("*", layer.path) for layer in layers]
    counts, groups = Counter(patterns), defaultdict(list)
    for layer, pattern in zip(layers, patterns, strict=True):
        groups[pattern if counts[pattern] >= _FEWEST_FOLDED else layer.path].append(layer)
    return groups
