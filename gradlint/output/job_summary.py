"""The job summary of GitHub Actions, in Markdown. It also has what the annotations leave out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gradlint.core.findings import Severity
from gradlint.output import coverage, verdicts
from gradlint.output.hosted import Placed, placed
from gradlint.output.text import counted, harmless, tally
from gradlint.results.report_data import ReportData

_MOST_ROWS, _LONGEST_TEXT = 100, 300
"""GitHub drops a summary of more than 1 MiB."""


def render(report: ReportData) -> str:
    entries = sorted(placed(report), key=lambda entry: list(Severity).index(entry.finding.severity))
    blocks = [
        "### gradlint",
        *map(_prose, _outcome(report)),
        _table(("Severity", "Rule", "Where", "Finding"), [*map(_finding_row, entries)]),
        _table(("Function", "Verdict", "Reason"), _function_rows(report.summary.get("tested", {}))),
    ]
    return "".join(f"{block}\n\n" for block in blocks if block)


def _outcome(report: ReportData) -> Iterator[str]:
    summary = report.summary
    if "tested" in summary:
        yield verdicts.totals(report)
    elif "files" in summary:
        functions, files = summary["functions"], summary["files"]
        checked = f"{counted(functions, 'Function')} in {counted(files, 'file')}"
        yield f"Read {checked}: {tally(report.findings)}."
        yield from map(coverage.sentence, coverage.hidden(report))
    else:
        yield coverage.conclusion(report)
    if problem := summary.get("incomplete"):
        yield coverage.sentence(problem)
    for error in summary.get("internal_errors", ()):
        yield f"A fault in gradlint kept it from checking {error}"


def _finding_row(entry: Placed) -> list[str]:
    finding = entry.finding
    where = entry.path + (f":{entry.line}" if entry.span else "")
    return [
        finding.severity.value,
        f"{finding.code} {finding.name}",
        _code(where) if finding.location else "",
        _prose(entry.message),
    ]


def _function_rows(tested: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """The verified come last, so they are the first to be left out."""
    names = sorted(tested, key=lambda name: tested[name]["verdict"] == "verified")
    return [[_code(n), tested[n]["verdict"], _prose(tested[n]["reason"] or "")] for n in names]


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    lines = [
        f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows[:_MOST_ROWS])
    ]
    if rest := rows[_MOST_ROWS:]:
        lines.append(f"\nThe log has {len(rest):,} more.")
    return "\n".join(lines)


def _prose(text: str) -> str:
    """Backticks in `text` mark code. Nothing else in it becomes markup."""
    parts = _shortened(" ".join(text.splitlines())).split("`")
    if len(parts) % 2 == 0:
        parts = ["`".join(parts)]
    return "".join(_code(part) if n % 2 else _escaped(part) for n, part in enumerate(parts))


def _code(text: str) -> str:
    return f"<code>{_escaped(_shortened(text))}</code>"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_~$&<>\[\]|#!]", r"\\\g<0>", harmless(text))
