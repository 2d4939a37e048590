"""The top of the page: the result, the split of the nodes, and why some are not verified."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree.ElementTree import Element

from gradlint.output import coverage
from gradlint.output.html.markup import MARKS, Content, badge, meter, prose, split, tag, worst
from gradlint.output.text import counted, tally
from gradlint.results.report_data import ReportData

_ROWS_OPEN = 6
_MEANINGS = {
    "verified": "matches the measurement",
    "failed": "shown to be at fault",
    "surrogate": "differs on purpose",
    "inconclusive": "could not be decided",
    "skipped": "was not replayed",
}


def headline(report: ReportData) -> str:
    if report.findings:
        return tally(report.findings)
    if coverage.shortfall(report.summary):
        return "The trace is incomplete"
    if any(coverage.gaps(report.summary)):
        return "No findings, but not all was checked"
    hides_some = report.summary.get("failed") or report.summary.get("baselined")
    return "No findings to show" if hides_some else "No problems found"


def summary_section(report: ReportData) -> Element:
    summary = report.summary
    caveats = list(_caveats(report))
    status = "failed" if report.failing() else "inconclusive" if caveats else "verified"
    return tag(
        "section",
        "",
        tag("h1", "", badge(status), headline(report)),
        tag("p", "lead", " · ".join(_facts(summary))),
        (tag("p", "caveat", prose(text)) for text in caveats),
        _verdicts(summary) if summary.get("nodes") else None,
        id="summary",
    )


def _facts(summary: Mapping[str, Any]) -> Iterator[str]:
    if summary.get("script"):
        yield summary["script"]
    if "files" in summary:
        functions = counted(summary.get("functions", 0), "custom Function")
        yield f"Checked {functions} in {counted(summary['files'], 'file')}, without running them"
    if "tested" in summary:
        yield f"Tested {counted(len(summary['tested']), 'Function')}"
    elif "nodes" in summary:
        yield f"Traced {counted(summary['nodes'], 'node')} in {counted(summary['steps'], 'step')}"
    if summary.get("repeated"):
        yield f"{summary['repeated']} more repeated them"
    if summary.get("stopped"):
        yield "stopped by --steps"
    if summary.get("baselined"):
        yield f"left out {counted(summary['baselined'], 'finding')} known to the baseline"
    if summary.get("ranks"):
        yield counted(len(summary["ranks"]), "rank")
    if summary.get("torch"):
        yield f"torch {summary['torch']}"


def _caveats(report: ReportData) -> Iterator[str]:
    if shortfall := coverage.shortfall(report.summary):
        yield coverage.sentence(shortfall)
    # The tracer's errors are spelt out below.
    gaps = coverage.gaps({**report.summary, "tracer_errors": {}})
    yield from map(coverage.sentence, [*coverage.hidden(report), *gaps])
    for error, times in report.summary.get("tracer_errors", {}).items():
        yield f"The tracer failed {counted(times, 'time')}, and may have missed calls: {error}"


def _verdicts(summary: Mapping[str, Any]) -> Content:
    verdicts = Counter({status: summary[status] for status in MARKS})
    tiles = [
        tag(
            "div",
            f"tile {status}" if verdicts[status] else "tile empty",
            tag("b", "", f"{verdicts[status]:,}"),
            tag("span", "", badge(status), status),
            tag("small", "", meaning),
        )
        for status, meaning in _MEANINGS.items()
    ]
    reasons = [
        _row(entry["status"], prose(entry["reason"]), Counter({entry["status"]: entry["nodes"]}))
        for entry in summary.get("reasons", ())
    ]
    names = {**summary.get("undecided_functions", {}), **summary.get("custom_functions", {})}
    functions = [_function_row(name, summary) for name in names]
    return [
        meter(verdicts),
        tag("div", "tiles", tiles),
        _listing("Why nodes are not verified", reasons),
        _listing("Custom Functions", functions),
    ]


def _function_row(name: str, summary: Mapping[str, Any]) -> Element:
    counts = Counter(summary["custom_functions"].get(name, {}))
    status, remarks = worst(counts), []
    if (resolution := coverage.resolution_of(summary, name)) is not None:
        remarks.append(coverage.resolution_text(resolution))
    remarks += coverage.extent_of(summary, name)
    if reason := summary.get("undecided_functions", {}).get(name):
        remarks.append(reason)
        status = worst(counts + Counter(["skipped"]))
    details = [tag("small", "remark", prose(remark)) for remark in remarks]
    return _row(status, [tag("code", "", name), details], counts)


def _row(status: str, subject: Content, verdicts: Counter[str]) -> Element:
    return tag("div", "row", badge(status), tag("span", "grow", subject), split(verdicts))


def _listing(title: str, rows: list[Element]) -> Content:
    if not rows:
        return None
    rest = rows[_ROWS_OPEN:]
    more = tag("details", "", tag("summary", "row", f"{len(rest)} more"), rest) if rest else None
    return [tag("h3", "", title), tag("div", "card", rows[:_ROWS_OPEN], more)]
