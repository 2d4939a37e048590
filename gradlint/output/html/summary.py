"""The top of the page: the result, the split of the nodes, and why some are not verified."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree.ElementTree import Element

from gradlint.output.html.markup import MARKS, Content, badge, meter, prose, split, tag, worst
from gradlint.output.text import counted, tally
from gradlint.report import Report
from gradlint.results.coverage import undecided

_ROWS_OPEN = 6
_MEANINGS = {
    "verified": "matches the measurement",
    "failed": "shown to be at fault",
    "surrogate": "differs on purpose",
    "inconclusive": "could not be decided",
    "skipped": "was not replayed",
}


def headline(report: Report) -> str:
    if report.findings:
        return tally(report.findings)
    if _shortfall(report.summary):
        return "The trace is incomplete"
    hides_some = report.summary.get("failed") or report.summary.get("baselined")
    return "No findings to show" if hides_some else "No problems found"


def summary_section(report: Report) -> Element:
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
    if "nodes" in summary:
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


def _shortfall(summary: Mapping[str, Any]) -> str | None:
    """The command says how its program ended; a block has only its counts."""
    return summary.get("incomplete") or (undecided(summary) if "nodes" in summary else None)


def _caveats(report: Report) -> Iterator[str]:
    if shortfall := _shortfall(report.summary):
        yield f"{shortfall[0].upper()}{shortfall[1:]}."
    if report.summary.get("failed") and not report.failing():
        yield f"{counted(report.summary['failed'], 'node')} failed, with no error or warning shown."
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
    functions = [
        _row(worst(Counter(counts)), tag("code", "", name), Counter(counts))
        for name, counts in summary.get("custom_functions", {}).items()
    ]
    return [
        meter(verdicts),
        tag("div", "tiles", tiles),
        _listing("Why nodes are not verified", reasons),
        _listing("Custom Functions", functions),
    ]


def _row(status: str, subject: Content, verdicts: Counter[str]) -> Element:
    return tag("div", "row", badge(status), tag("span", "grow", subject), split(verdicts))


def _listing(title: str, rows: list[Element]) -> Content:
    if not rows:
        return None
    rest = rows[_ROWS_OPEN:]
    more = tag("details", "", tag("summary", "row", f"{len(rest)} more"), rest) if rest else None
    return [tag("h3", "", title), tag("div", "card", rows[:_ROWS_OPEN], more)]
