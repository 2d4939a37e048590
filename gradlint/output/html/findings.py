"""Each finding, with its source and its evidence."""

from __future__ import annotations

import linecache
import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from gradlint.core.findings import Finding, Location, Related
from gradlint.output.html.folding import Branch, Leaf, path_of
from gradlint.output.html.links import EXPLOSION, Links
from gradlint.output.html.markup import Content, dotted, first_few, prose, section, tag
from gradlint.output.html.modules import OUTSIDE, copies
from gradlint.output.html.plot import plot
from gradlint.output.text import position

_LINES_BEFORE, _LINES_AFTER = 3, 1
_CHARTS_NAMED = 3
_CONTEXT = {
    "test": "test",
    "step": "step",
    "inputs": "inputs",
    "ranks": "ranks",
    "occurrences": "times seen",
    "exception": "exception",
    "repro": "repro",
}

_Notes = Iterator[tuple[str, Content]]


def findings_section(links: Links) -> Element:
    cards = (_finding(number, links) for number in range(len(links.findings)))
    return section("findings", "Findings", "", cards)


def _finding(number: int, links: Links) -> Element:
    finding = links.findings[number]
    where = finding.location
    heading = [
        tag("span", "severity", finding.severity.value),
        tag("code", "", f"{finding.code} {finding.name}"),
        tag("code", "subject", dotted(finding.subject)),
    ]
    notes = [
        *_advice(finding),
        *_occurrences(number, links),
        *_charts(number, links),
        *_context(finding),
    ]
    text = [
        _source(where, "", _LINES_BEFORE, _LINES_AFTER) if where else None,
        (_related(related, where) for related in finding.related),
        tag("dl", "", ([tag("dt", "", k), tag("dd", "", v)] for k, v in notes)),
        _witness(finding),
    ]
    return tag(
        "article",
        f"card finding {finding.severity.value}",
        tag("div", "heading", heading),
        tag("h3", "", prose(finding.message)),
        tag("div", "columns", tag("div", "text", text), plot(finding)),
        id=links.anchor(number),
    )


def _advice(finding: Finding) -> _Notes:
    for title, text in (("impact", finding.impact), ("help", finding.help)):
        if text:
            yield title, prose(text)
    if finding.fix:
        flags = "--fix" if finding.fix.is_safe else "--fix --unsafe-fixes"
        yield "fix", prose(f"`{flags}` will {finding.fix.title}")


def _occurrences(number: int, links: Links) -> _Notes:
    """Every row that has the finding. Layers that the tree folds are named together."""
    finding = links.findings[number]
    rows = [
        _occurrence(above, leaf, number, links)
        for above, leaf in links.leaves
        if number in leaf.findings
    ]
    if rows:
        yield "where", first_few(rows)
    elif functions := [name for name in links.tested if name in finding.extent.functions]:
        yield "tested", [tag("div", "", links.link(f, "mono", dotted(f))) for f in functions]
    elif module := finding.evidence.get("module"):
        yield "where", _plain(module)


def _occurrence(above: Sequence[Branch], leaf: Leaf, number: int, links: Links) -> Element:
    path = path_of(above) + (leaf.name,) * leaf.is_parameter
    to_graph = [
        links.link(step, "jump", "in the graph", step.source and " ({}:{})".format(*step.source))
        for step in links.steps_of(leaf, number)
    ]
    return tag(
        "div",
        "occurrence",
        links.link(leaf, "mono", dotted(".".join(path)) if path else OUTSIDE),
        copies(math.prod(branch.copies for branch in above)),
        ([" ", link] for link in to_graph),
    )


def _charts(number: int, links: Links) -> _Notes:
    """The gradient sizes of the layers that it names, and an explosion that came before it."""
    step = links.findings[number].evidence.get("step")
    began = links.explosion.first.began if links.explosion else None
    if began and isinstance(step, int) and began.step <= step:
        text = f"the gradients began to explode {began.when()}"
        yield "before it", tag("a", "", text, href=f"#{EXPLOSION}")
    if layers := [path for path in links.sizes if number in links.in_layer(path)]:
        rest = layers[_CHARTS_NAMED:]
        more = tag("a", "", f"and {len(rest):,} more", href="#gradients") if rest else None
        yield "charts", [[tag("div", "", links.to_layer(x)) for x in layers[:_CHARTS_NAMED]], more]


def _context(finding: Finding) -> _Notes:
    for key, title in _CONTEXT.items():
        if value := finding.evidence.get(key):
            yield title, _plain(value)


def _plain(value: object) -> Element:
    items = value if isinstance(value, list | tuple) else [value]
    return tag("span", "mono", ", ".join(map(str, items)))


def _witness(finding: Finding) -> Element | None:
    if not (script := finding.evidence.get("witness")):
        return None
    code = tag("pre", "mono", ([line, tag("br")] for line in str(script).splitlines()))
    return tag("details", "witness", tag("summary", "row", "A script that shows it"), code)


def _related(related: Related, primary: Location | None) -> Element:
    if related.location == primary:
        return tag("div", "source", tag("div", "caption", prose(related.message)))
    return _source(related.location, related.message, 0, 0)


def _source(location: Location, remark: str, before: int, after: int) -> Element:
    text = location.source_line()
    # A notebook's cell or an unsaved buffer has other neighbours than the file's lines.
    in_file = linecache.getline(location.path, location.line).rstrip()
    if location.cell is not None or in_file != text:
        before = after = 0
    lines = []
    for number in range(max(1, location.line - before), location.line + after + 1) if text else ():
        gutter = tag("span", "number", str(number))
        if number == location.line:
            lines.append(tag("div", "line at", gutter, tag("span", "", _marked(text, location))))
        elif (other := linecache.getline(location.path, number).rstrip()) or number < location.line:
            lines.append(tag("div", "line", gutter, tag("span", "", other)))
    caption = tag("div", "caption", tag("span", "mono", position(location)), " ", prose(remark))
    return tag("div", "source", caption, tag("div", "lines", lines) if lines else None)


def _marked(text: str, location: Location) -> Content:
    start = max(location.column - 1, len(text) - len(text.lstrip()))
    end = max(start, location.end_column - 1) if location.end_line == location.line else len(text)
    return [text[:start], tag("mark", "", text[start:end]), text[end:]]
