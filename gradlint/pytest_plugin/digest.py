"""What the end of the run needs from one test, as plain values that xdist can send."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from gradlint.core.findings import Finding, Severity
from gradlint.pytest_plugin.excuses import was_raised, was_returned
from gradlint.report import Report
from gradlint.results.coverage import counted_once
from gradlint.results.status import Status


class Digest(TypedDict):
    test: str
    steps: int
    nodes: dict[str, int]
    functions: dict[str, dict[str, int]]
    capped: dict[str, int]
    resolutions: dict[str, float]
    undecided: dict[str, str]
    faults: dict[str, str]
    """Why a Function failed, or is a surrogate."""
    has_silenced: bool
    baselined: int
    matches: dict[str, bool]
    in_gradcheck: dict[str, str]
    """With the reason why that did not decide it, should nothing else."""
    ran: list[str]
    remarks: list[str]
    tracer_errors: list[str]


def function_counts(report: Report, excused: Sequence[Finding]) -> dict[str, dict[str, int]]:
    """An error or an infinity that the test asked for says nothing of the Function's formula."""
    at_fault = {f.subject for f in report.failing() if not (was_raised(f) or was_returned(f))}
    labels = {f.subject: "not finite" for f in excused if was_returned(f)}
    labels |= {f.subject: "raised" for f in excused if was_raised(f)}
    once = counted_once(report.summary)["custom_functions"]
    functions = {name: dict(counts) for name, counts in once.items()}
    for name, counts in functions.items():
        subject = name.rpartition(".")[2]
        if subject in labels.keys() - at_fault and "failed" in counts:
            counts[labels[subject]] = counts.pop("failed")
    return functions


def faults(report: Report) -> dict[str, str]:
    excuses = {
        entry["subject"]: entry["cause"]
        for entry in report.summary["reasons"]
        if entry["status"] == Status.SURROGATE
    }
    failures = {
        finding.subject: f"{finding.code} {finding.message}"
        for finding in reversed(report.failing(Severity.WARNING))
    }
    found = {}
    for name, counts in report.summary["custom_functions"].items():
        subject = name.rpartition(".")[2]
        if counts.get("failed"):
            found[name] = failures.get(subject, "its finding is silenced, or is another's fault")
        elif counts.get("surrogate"):
            found[name] = excuses.get(subject, "a deliberate gradient")
    return found
