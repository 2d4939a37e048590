"""The top of the page: the result, the split of the verdicts, and what was not checked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree.ElementTree import Element

from gradlint.core.names import listed
from gradlint.output import coverage
from gradlint.output.html.explosion import explosion_card
from gradlint.output.html.functions import function_rows, resolution_key
from gradlint.output.html.links import Links
from gradlint.output.html.markup import Content, badge, first_few, meter, prose, row, tag
from gradlint.output.text import counted, tally
from gradlint.results.coverage import counted_once
from gradlint.results.graph import combined
from gradlint.results.growth import explosion_in
from gradlint.results.report_data import ReportData

_MEANINGS = {
    "verified": "matches the measurement",
    "failed": "shown to be at fault",
    "surrogate": "differs on purpose",
    "inconclusive": "could not be decided",
    "skipped": "was not checked",
}
_NODES = "A node is one operation of the backward pass."
_REPEATS = (
    "Repeats are left out of the counts: a custom Function is replayed in each step, "
    "and a built-in op only in its first."
)
_NOT_STABILITY = (
    "The verdicts below say whether each op's backward is right in the steps that were checked. "
    "Right gradients can explode too."
)
_STATIC = (
    "`check` only reads the source, and is silent on what it cannot follow, so it verifies no "
    "gradient. `gradlint test` and `gradlint trace` run the Functions and measure them."
)


def headline(report: ReportData) -> str:
    summary = report.summary
    if "tested" not in summary and explosion_in(combined(report.graphs).sizes):
        return f"The gradients exploded; {tally(report.findings)}"
    if report.findings:
        has_gaps = not report.failing() and any(_gaps(summary))
        return tally(report.findings) + ", and not all was checked" * has_gaps
    if coverage.shortfall(summary):
        return f"The {'run' if 'tested' in summary else 'trace'} is incomplete"
    if any(_gaps(summary)):
        return "No findings, but not all was checked"
    if summary.get("failed") or summary.get("baselined"):
        return "No findings to show"
    if "files" in summary:
        return "No findings in the source" if summary.get("functions") else "No Function to check"
    return "No problems found"


def summary_section(report: ReportData, links: Links) -> Element:
    summary = counted_once(report.summary)
    caveats = list(_caveats(report))
    doubt = "warning" if links.explosion else "inconclusive" if caveats else "verified"
    status = "failed" if report.failing() else doubt
    if "tested" in summary:
        counts = _tiles(Counter(entry["verdict"] for entry in summary["tested"].values()))
    else:
        counts = _nodes(summary, coverage.repeats(report.summary))
        counts = [
            counts,
            _listing("Custom Functions", function_rows(summary, links)),
            resolution_key(summary),
        ]
    return tag(
        "section",
        "",
        tag("h1", "", badge(status), headline(report)),
        tag("p", "lead", prose(" · ".join(_facts(summary)))),
        (tag("p", "caveat", prose(text)) for text in caveats),
        _explosion(links),
        counts,
        id="summary",
    )


def _explosion(links: Links) -> Content:
    if links.explosion is None:
        return None
    return [explosion_card(links.explosion, links), tag("p", "lead", _NOT_STABILITY)]


def _facts(summary: Mapping[str, Any]) -> Iterator[str]:
    if summary.get("script"):
        yield summary["script"]
    if "files" in summary:
        functions = counted(summary.get("functions", 0), "custom Function")
        yield f"Checked {functions} in {counted(summary['files'], 'file')}, without running them"
    if "tested" in summary:
        yield listed(summary["targets"])
        device = f" on {summary['device']}" if summary["device"] else ""
        yield f"Tested {counted(len(summary['tested']), 'Function')}{device}"
        yield f"seed {summary['seed']}"
    elif "nodes" in summary:
        yield f"Traced {counted(summary['nodes'], 'node')} in {counted(summary['steps'], 'step')}"
    if summary.get("triton_interpreter"):
        yield "Triton kernels ran in Triton's interpreter"
    if summary.get("untraced_steps"):
        yield f"{summary['untraced_steps']} of them unchecked, before --start-step"
    if summary.get("watched"):
        yield f"{summary['watched']} of them only watched for NaN and Inf"
    if summary.get("steps") and summary.get("optimiser_steps") == 0 and "tested" not in summary:
        yield "no optimiser step, so the training loop was not checked"
    if summary.get("stopped"):
        yield "stopped early; `--steps all` lets the program finish"
    if summary.get("ranks"):
        yield counted(len(summary["ranks"]), "rank")
    if summary.get("torch"):
        yield f"torch {summary['torch']}"


def _gaps(summary: Mapping[str, Any]) -> Iterator[str]:
    """The gaps in the terminal's last line, and the Functions of which only some calls were
    checked."""
    # `gradlint test` counts Functions, and not nodes.
    no_nodes = {"inconclusive": 0, "skipped": 0} if "tested" in summary else {}
    yield from coverage.gaps({**summary, **no_nodes})
    counts = summary.get("custom_functions", {})
    sampled = {name for name in counts if counts[name].get("skipped")}
    sampled.update(summary.get("capped", ()))
    if names := sorted(sampled.difference(summary.get("undecided_functions", ()))):
        yield f"not every call of {listed([f'`{name}`' for name in names])} was checked"


def _caveats(report: ReportData) -> Iterator[str]:
    if shortfall := coverage.shortfall(report.summary):
        yield coverage.sentence(shortfall)
    # The tracer's errors are spelt out below.
    gaps = _gaps({**report.summary, "tracer_errors": {}})
    yield from map(coverage.sentence, [*coverage.hidden(report), *gaps])
    for error, times in report.summary.get("tracer_errors", {}).items():
        yield f"The tracer failed {counted(times, 'time')}, and may have missed calls: {error}"
    if "files" in report.summary and not report.failing():
        yield _STATIC


def _tiles(verdicts: Counter[str]) -> Content:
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
    return [meter(verdicts), tag("div", "tiles", tiles)] if verdicts.total() else None


def _nodes(summary: Mapping[str, Any], repeats: str | None) -> Content:
    if not summary.get("nodes"):
        return None
    reasons = [
        row(entry["status"], prose(entry["reason"]), Counter({entry["status"]: entry["nodes"]}))
        for entry in summary.get("reasons", ())
    ]
    return [
        _tiles(Counter({status: summary[status] for status in _MEANINGS})),
        tag("p", "lead counting", f"{_NODES} {repeats} {_REPEATS}" if repeats else _NODES),
        _listing("Why nodes are not verified", reasons),
    ]


def _listing(title: str, rows: list[Element]) -> Content:
    return [tag("h3", "", title), tag("div", "card listing", first_few(rows))] if rows else None
