"""Draws the backward graph as a version history is drawn: a row for each step, edges in lanes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from gradlint.output.html.folding import Path
from gradlint.output.html.links import Links
from gradlint.output.html.markup import badge, dotted, section, split, tag
from gradlint.output.html.modules import copies
from gradlint.output.html.steps import Step
from gradlint.output.text import counted, harmless
from gradlint.results.graph import ELSEWHERE, GraphSummary

_ROW, _LANE, _RADIUS = 26, 10, 9
"""In pixels. The style sheet gives badges the same size, and stretches the drawing to its rows."""
_MAX_LANES = 14
_ALWAYS_FITS = 20
_LEAD = (
    "The gradient flows down, from the loss. A row is every call of one op from one line; "
    "a dashed edge leads back up, to a row that runs again."
)


def graph_section(graph: GraphSummary, links: Links) -> Element:
    rows: list[Element] = []
    row_of: dict[int, int] = {}
    for layers, run in itertools.groupby(links.steps, lambda step: step.layers):
        group = list(run)
        folded = layers[0] if layers and len(group) > 1 else ()
        if layers and folded:
            name = tag("b", "mono", dotted(".".join(folded[1:] or folded)))
            rows.append(tag("div", "step folded title", name, copies(layers[1])))
        for step in group:
            row_of |= {graph.places[place]: len(rows) for place in step.places}
            rows.append(_row(step, folded, links))
    edges = {(row_of[a], row_of[b]) for a, b in graph.edges if a in row_of and b in row_of}
    drawing, undrawn = _drawing({(a, b) for a, b in edges if a != b}, len(rows))
    lead = _LEAD
    if any(step.size > 1 for step in links.steps):
        lead += " To save room, some neighbouring ops share a row."
    if undrawn:
        lead += f" There was no room for {counted(undrawn, 'long edge')}."
    if ELSEWHERE in graph.places:
        lead += f" The calls that found no room in the record count as {ELSEWHERE[1]}."
    drawing = tag("div", "card graph", drawing, tag("div", "steps", rows))
    return section("graph", "Backward graph", lead, drawing)


def _row(step: Step, folded: Path, links: Links) -> Element:
    status = links.status(step.verdicts, step.findings)
    # Inside a fold its title has the path, and elsewhere the model's name adds little.
    module = ".".join(step.module[len(folded) :] if folded else step.module[1:] or step.module)
    at_fault = list(dict.fromkeys(place[0] for place in step.faulty))
    if step.layers and 0 < len(at_fault) < len({place[0] for place in step.places}):
        more = len(at_fault) - 1
        inner = at_fault[0].partition(".")[2]
        # A bare number would read as a count.
        layer = at_fault[0] if inner[:1].isdigit() else inner
        module = f"in {layer}" + f" and {more} more" * bool(more)
    module = module or ".".join(step.module[-1:]) or "(no module)"
    file, line = step.source or ("", None)
    return tag(
        "div",
        f"step {status}" + " folded" * bool(folded),
        badge(status),
        tag(
            "span",
            "what",
            _cut(tag("span", "mono name"), step.op),
            links.codes(step.verdicts, step.findings),
        ),
        _cut(links.link(links.leaf_of(step), "mono module"), module),
        # A long name gives way to the line's number.
        tag("span", "mono where", [_cut(tag("span"), file), tag("i", "", f":{line}")] * bool(file)),
        split(step.verdicts),
        id=links.anchor(step),
    )


def _cut(cell: Element, name: str) -> Element:
    """Fills a cell that cuts a long name at its start, and shows it whole under the pointer."""
    cell.set("dir", "rtl")
    cell.append(tag("bdi", "", name, dir="ltr"))
    if len(name) > _ALWAYS_FITS:
        cell.set("title", harmless(name))
    return cell


def _drawing(edges: set[tuple[int, int]], rows: int) -> tuple[Element, int]:
    """The edges, and how many of them found no lane."""
    direct = {(a, b) for a, b in edges if b == a + 1}
    # The edges that lead to one row from the same side share a lane.
    bundles: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for sender, receiver in sorted(edges - direct):
        bundles[receiver, sender > receiver].append(sender)
    spans = {key: range(min(key[0], *each), max(key[0], *each)) for key, each in bundles.items()}
    lanes = dict(_lanes(spans))
    width = _LANE * (max(lanes.values(), default=0) + 2) + 2 * _RADIUS + 4
    spine = width - _RADIUS
    straight = "".join(f"M{spine} {_middle(a)}v{_ROW}" for a, _ in sorted(direct))
    paths = [tag("path", "edge", d=straight)]
    for (receiver, is_back), lane in lanes.items():
        x = spine - _RADIUS - 4 - _LANE * (lane + 1)
        route = _route(bundles[receiver, is_back], receiver, spine, x)
        paths.append(tag("path", "edge back" if is_back else "edge", d=route))
        paths.append(tag("path", "arrow", d=f"M{spine - _RADIUS} {_middle(receiver)}l-6 -3.5v7z"))
    undrawn = sum(len(senders) for key, senders in bundles.items() if key not in lanes)
    box = f"0 0 {width} {rows * _ROW}"
    svg = tag("svg", "", paths, width=width, viewBox=box, preserveAspectRatio="none")
    svg.set("aria-hidden", "true")
    return svg, undrawn


def _lanes(spans: dict[tuple[int, bool], range]) -> Iterator[tuple[tuple[int, bool], int]]:
    """Short edges take the inner lanes, which keeps crossings few."""
    taken: list[set[int]] = [set() for _ in range(_MAX_LANES)]
    for key, span in sorted(spans.items(), key=lambda entry: len(entry[1])):
        for lane, rows in enumerate(taken):
            if rows.isdisjoint(span):
                rows.update(span)
                yield key, lane
                break


def _route(senders: Sequence[int], receiver: int, spine: int, x: int) -> str:
    bend = 8 if senders[0] < receiver else -8
    ordered = sorted(senders, key=lambda sender: -abs(sender - receiver))
    # An edge leaves a little to the side of where others arrive.
    exits = [_middle(sender) + bend // 2 for sender in ordered]
    farthest, *nearer = (f"M{spine} {y}H{x + 8}q-8 0 -8 {bend}" for y in exits)
    return f"{farthest}V{_middle(receiver) - bend}q0 {bend} 8 {bend}H{spine}{''.join(nearer)}"


def _middle(row: int) -> int:
    return row * _ROW + _ROW // 2
