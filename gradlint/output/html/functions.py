"""The custom Functions: a trace's list of them, and the table of `gradlint test`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element

from gradlint.output import coverage
from gradlint.output.html.links import Links
from gradlint.output.html.markup import MARKS, badge, dotted, prose, row, section, tag

_COLUMNS = ("Function", "Verdict", "Inputs", "Details")
_LEAD = "Resolution is the smallest relative error in the gradient that would have shown."
_EXAMPLE = (
    "To reach it, declare an example; `gradlint test module:Name` prints the snippet to fill in."
)


def function_rows(summary: Mapping[str, Any], links: Links) -> list[Element]:
    """One row for each custom Function of a trace, the worst first."""
    undecided, capped = summary.get("undecided_functions", {}), summary.get("capped", {})
    counts, rows = summary.get("custom_functions", {}), []
    for name in {**undecided, **counts, **capped}:
        verdicts, findings = Counter(counts.get(name, {})), links.about(name)
        remarks = _remarks(summary, name, undecided.get(name))
        if name in capped:
            remarks.append(f"{capped[name]} more past the cap")
        is_partial = name in undecided or name in capped
        status = links.status(verdicts + Counter(skipped=is_partial), findings)
        details = [tag("small", "remark", prose(remark)) for remark in remarks]
        subject = [tag("code", "", dotted(name)), links.codes(verdicts, findings), details]
        rows.append((status, row(status, subject, verdicts)))
    return [each for _, each in sorted(rows, key=lambda entry: list(MARKS).index(entry[0]))]


def resolution_key(summary: Mapping[str, Any]) -> Element | None:
    """Explains the word, if a row of a trace's list uses it."""
    names = summary.get("custom_functions", ())
    is_used = any(coverage.resolution_of(summary, name) is not None for name in names)
    return tag("p", "lead key", _LEAD) if is_used else None


def tested_section(summary: Mapping[str, Any], links: Links) -> Element:
    tested = summary["tested"]
    names = sorted(tested, key=lambda name: list(MARKS).index(tested[name]["verdict"]))
    head = tag("tr", "", (tag("th", "", title, scope="col") for title in _COLUMNS))
    body = [_tested_row(name, summary, links) for name in names]
    table = tag("table", "", tag("thead", "", head), tag("tbody", "", body))
    return section("functions", "Functions", _LEAD, tag("div", "card tested", table))


def _tested_row(name: str, summary: Mapping[str, Any], links: Links) -> Element:
    entry, findings = summary["tested"][name], links.about(name)
    verdict = entry["verdict"]
    remarks = _remarks(summary, name, entry["reason"]) + [_EXAMPLE] * entry["needs_example"]
    details = [
        tag("p", "", links.codes(Counter(), [number]), prose(links.findings[number].message))
        for number in findings
    ]
    if verdict == "failed" and not findings:
        details.append(tag("p", "", links.codes(Counter([verdict]), ())))
    details += [tag("p", "", prose(line)) for each in remarks for line in each.splitlines()]
    cells = [
        tag("th", "mono", dotted(name), scope="row"),
        tag("td", "", tag("span", "verdict", badge(verdict), verdict)),
        tag("td", "origin", prose(entry["origin"] or "none")),
        tag("td", "details", details),
    ]
    return tag("tr", verdict, cells, id=links.anchor(name))


def _remarks(summary: Mapping[str, Any], name: str, reason: str | None) -> list[str]:
    resolution = coverage.resolution_of(summary, name)
    measured = [] if resolution is None else [coverage.resolution_text(resolution)]
    return [*measured, *coverage.extent_of(summary, name), *filter(None, [reason])]
