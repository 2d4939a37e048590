"""The default format: source lines with carets, what goes wrong, and what to do."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from gradlint.core.findings import Finding, Location
from gradlint.core.names import listed
from gradlint.output.text import BLUE, BOLD, SEVERITY_STYLES, harmless, paint, position, width
from gradlint.results.report_data import ReportData

_WRAP_AT = 100
_CONTEXT_KEYS = ("module", "step", "inputs", "ranks", "occurrences", "repro")


def render(report: ReportData, color: bool) -> str:
    return "".join("\n".join(_lines(finding, color)) + "\n\n" for finding in report.findings)


def _lines(finding: Finding, color: bool) -> Iterator[str]:
    style = SEVERITY_STYLES[finding.severity]
    label = paint(f"{finding.severity}[{finding.code}]", style, color)
    yield f"{label}: {paint(harmless(finding.message), BOLD, color)}"

    marks = [(related.location, "-", related.message, BLUE) for related in finding.related]
    if finding.location:
        marks.insert(0, (finding.location, "^", "", style))
    margin = " " * max((len(str(mark[0].line)) for mark in marks), default=1)
    bar = paint(f"{margin} |", BLUE, color)
    for index, unit in enumerate(dict.fromkeys((mark[0].path, mark[0].cell) for mark in marks)):
        here = [mark for mark in marks if (mark[0].path, mark[0].cell) == unit]
        primary = index == 0 and finding.location is not None
        subject = f" in {harmless(finding.subject)}" if primary and finding.subject else ""
        arrow = paint("-->" if primary else ":::", BLUE, color)
        yield f"{margin}{arrow} {position(here[0][0])}{subject}"
        yield bar
        shown = None
        for location, symbol, message, mark_style in sorted(here, key=lambda mark: mark[0].line):
            source = location.source_line()
            if source and location.line != shown:
                if shown is not None and location.line > shown + 1:
                    yield paint("...", BLUE, color)
                number = paint(f"{location.line:>{len(margin)}} |", BLUE, color)
                yield f"{number} {harmless(source)}"
                shown = location.line
            if source or message:
                marker = _underline(source, location, symbol) if source else position(location)
                yield f"{bar} {paint(f'{marker} {harmless(message)}'.rstrip(), mark_style, color)}"
        yield bar

    notes = {"where": _context(finding.evidence), "impact": finding.impact, "help": finding.help}
    if finding.fix:
        flags = "--fix" if finding.fix.is_safe else "--fix --unsafe-fixes"
        notes["fix"] = f"`{flags}` will {finding.fix.title}"
    for title, text in notes.items():
        if text:
            hanging = " " * len(f"{margin} = {title}: ")
            wrapped = textwrap.wrap(
                harmless(text),
                _WRAP_AT - len(hanging),
                break_long_words=False,
                break_on_hyphens=False,
            )
            heading = f"{margin} {paint('=', BLUE, color)} {paint(title, BOLD, color)}: "
            yield heading + f"\n{hanging}".join(wrapped)
    if witness := finding.evidence.get("witness"):
        yield f"{margin} {paint('=', BLUE, color)} {paint('witness', BOLD, color)}:"
        yield ""
        # At the margin and unwrapped, so that it can be pasted.
        yield from map(harmless, str(witness).splitlines())


def _underline(source: str, location: Location, symbol: str) -> str:
    start = max(location.column - 1, len(source) - len(source.lstrip()))
    end = location.end_column - 1 if location.end_line == location.line else len(source)
    return " " * width(source[:start]) + symbol * max(1, width(source[start:end]))


def _context(evidence: Mapping[str, Any]) -> str:
    present = [key for key in _CONTEXT_KEYS if evidence.get(key) not in (None, "", [], (), {})]
    facts = {key: f"{key} {_plain(evidence[key])}" for key in present}
    if modules := evidence.get("modules"):
        facts["module"] = f"modules {listed(modules)}"
    return "; ".join(facts.values())


def _plain(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={item}" for key, item in value.items())
    return ", ".join(map(_plain, value)) if isinstance(value, list | tuple) else str(value)
