"""The size of each layer's gradient. Numbered layers share a row, with a bar for each."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from gradlint.output.html.markup import Content, section, tag
from gradlint.output.html.modules import copies
from gradlint.results.graph import MAX_LAYERS, GraphSummary

_ROWS_OPEN = 30
_FEWEST_FOLDED = 3
_INDEX = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")
_TITLE = "Gradient size by layer"
_LEAD = (
    "The root mean square of `.grad` after the first traced backward that filled it, before any "
    "clipping or unscaling. Numbered layers share a row, first to last from left to right."
)
_ABSENT = (
    "Nothing was measured: no backward left a plain tensor in a `.grad`. "
    "`torch.autograd.grad` leaves none, and sharded gradients are not read."
)


@dataclass(frozen=True)
class _Layer:
    path: str
    size: float | None

    @property
    def oddity(self) -> str | None:
        """Why it has no place on a logarithmic scale."""
        if self.size is None:
            return "no .grad"
        return "zero" if self.size == 0 else None if math.isfinite(self.size) else "not finite"

    @property
    def exponent(self) -> float | None:
        return None if self.oddity or self.size is None else math.log10(self.size)


def gradients_section(graph: GraphSummary) -> Element:
    layers = [
        _Layer(path, norm / math.sqrt(elements) if elements else None)
        for path, (norm, elements) in graph.gradients.items()
    ]
    if not layers:
        return section("gradients", _TITLE, _ABSENT)
    exponents = [layer.exponent for layer in layers if layer.exponent is not None]
    low = math.floor(min(exponents, default=0)) - 1
    high = math.floor(max(exponents, default=0)) + 1
    rows = [_row(name, group, low, high) for name, group in _grouped(layers).items()]
    rest = rows[_ROWS_OPEN:]
    more = tag("details", "", tag("summary", "row", f"{len(rest)} more"), rest) if rest else None
    lead = f"{_LEAD} Heights are logarithmic, from 1e{low} to 1e{high}."
    if len(layers) >= MAX_LAYERS:
        lead += f" Only the first {MAX_LAYERS} layers were measured."
    return section("gradients", _TITLE, lead, tag("div", "card sizes", rows[:_ROWS_OPEN], more))


def _grouped(layers: Sequence[_Layer]) -> dict[str, list[_Layer]]:
    alike = defaultdict(list)
    for layer in layers:
        alike[_INDEX.sub("*", layer.path)].append(layer)
    groups = {}
    for layer in layers:
        pattern = _INDEX.sub("*", layer.path)
        is_folded = len(alike[pattern]) >= _FEWEST_FOLDED
        groups[pattern if is_folded else layer.path] = alike[pattern] if is_folded else [layer]
    return groups


def _row(name: str, layers: Sequence[_Layer], low: int, high: int) -> Element:
    return tag(
        "div",
        "row",
        tag("span", "label", tag("span", "mono", name), copies(len(layers))),
        tag("span", "bars", (_bar(layer, low, high) for layer in layers)),
        tag("span", "range", _range(layers)),
    )


def _bar(layer: _Layer, low: int, high: int) -> Element:
    if layer.exponent is None:
        return tag("i", "odd", title=f"{layer.path}: {layer.oddity}")
    height = f"height:{100 * (layer.exponent - low) / (high - low):.0f}%"
    return tag("i", style=height, title=f"{layer.path}: {layer.size:.2e}")


def _range(layers: Sequence[_Layer]) -> Content:
    sizes = sorted(layer.size for layer in layers if layer.size and not layer.oddity)
    ends = dict.fromkeys(f"{size:.1e}" for size in sizes[:1] + sizes[-1:])
    oddities = [layer.oddity for layer in layers if layer.oddity]
    return [
        tag("span", "mono", " to ".join(ends)),
        (
            tag("b", "", f"{oddities.count(each)}: " * (len(layers) > 1), each)
            for each in dict.fromkeys(oddities)
        ),
    ]
