"""Each finding, with its source and its evidence."""

from __future__ import annotations

import linecache
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from gradlint.findings import Finding, Location, Related, Severity
from gradlint.output.html.markup import Content, prose, section, tag
from gradlint.output.html.plot import plot
from gradlint.output.text import position

_LINES_BEFORE, _LINES_AFTER = 3, 1
_CONTEXT_KEYS = ("module", "step", "inputs", "ranks", "occurrences", "exception", "repro")


def findings_section(findings: Sequence[Finding]) -> Element:
    by_severity = sorted(findings, key=lambda finding: list(Severity).index(finding.severity))
    return section("findings", "Findings", "", map(_finding, by_severity))


def _finding(finding: Finding) -> Element:
    where = finding.location
    heading = [
        tag("span", "severity", finding.severity.value),
        tag("code", "", f"{finding.code} {finding.name}"),
        tag("code", "subject", finding.subject),
    ]
    text = [
        _source(where, "", _LINES_BEFORE, _LINES_AFTER) if where else None,
        (_related(related, where) for related in finding.related),
        tag("dl", "", ([tag("dt", "", k), tag("dd", "", v)] for k, v in _notes(finding))),
    ]
    return tag(
        "article",
        f"card finding {finding.severity.value}",
        tag("div", "heading", heading),
        tag("h3", "", prose(finding.message)),
        tag("div", "columns", tag("div", "text", text), plot(finding)),
    )


def _notes(finding: Finding) -> Iterator[tuple[str, Content]]:
    for title, text in (("impact", finding.impact), ("help", finding.help)):
        if text:
            yield title, prose(text)
    if finding.fix:
        flags = "--fix" if finding.fix.is_safe else "--fix --unsafe-fixes"
        yield "fix", prose(f"`{flags}` will {finding.fix.title}")
    for key in _CONTEXT_KEYS:
        if value := finding.evidence.get(key):
            items = value if isinstance(value, list | tuple) else [value]
            yield key, tag("span", "mono", ", ".join(map(str, items)))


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
            lines.append(tag("div", "line at", gutter, _marked(text, location)))
        elif (other := linecache.getline(location.path, number).rstrip()) or number < location.line:
            lines.append(tag("div", "line", gutter, other))
    caption = tag("div", "caption", tag("span", "mono", position(location)), " ", prose(remark))
    return tag("div", "source", caption, tag("div", "lines", lines) if lines else None)


def _marked(text: str, location: Location) -> Content:
    start = max(location.column - 1, len(text) - len(text.lstrip()))
    end = max(start, location.end_column - 1) if location.end_line == location.line else len(text)
    return [text[:start], tag("mark", "", text[start:end]), text[end:]]
