"""Makes the report of a supervised run, and the words that sum it up."""

from __future__ import annotations

import linecache
from collections.abc import Iterator

from gradlint.core.findings import Finding, Location
from gradlint.core.names import quoted
from gradlint.core.processes import death
from gradlint.merging import merge
from gradlint.output.coverage import conclusion, coverage_lines, repeats, unchecked_expectations
from gradlint.output.text import counted
from gradlint.process.supervisor import Ending, TraceOutcome
from gradlint.report import Report
from gradlint.results.coverage import counted_once, undecided
from gradlint.results.cuts import PartialCut
from gradlint.results.exit_status import unmet_requirement
from gradlint.results.status import Status
from gradlint.runtime.codes import replay_unfinished

_NO_STEP = "Saw no optimiser step, so nothing between backward and the weights was checked."


def report_of(outcome: TraceOutcome) -> Report:
    report = merge(outcome.processes)
    report.summary |= {
        "program_status": outcome.status,
        "stopped": outcome.ending is Ending.STOPPED,
        "untraced_processes": outcome.untraced,
        "held_back": outcome.undone.to_dict(),
    }
    calls = {tuple(state.replaying): None for state in outcome.states if state.replaying}
    report.findings += [_unfinished(outcome, *call) for call in calls]  # type: ignore[arg-type]
    return report


def _unfinished(outcome: TraceOutcome, subject: str, path: str | None, line: int | None) -> Finding:
    happened = {
        Ending.HUNG: "hung",
        Ending.INTERRUPTED: "was interrupted",
    }.get(outcome.ending, f"was running when the program {death(outcome.status)}")
    text = linecache.getline(path or "", line or 0).rstrip()
    location = Location(path, line, 1, line, len(text) + 1) if path and line and text else None
    rule = replay_unfinished.RULE
    return rule.finding(
        f"the replay of `{subject}` {happened}",
        subject=subject,
        location=location,
        impact=rule.impact,
        help="" if outcome.ending is Ending.INTERRUPTED else rule.help,
    )


def shortfall(
    report: Report, outcome: TraceOutcome, *, require_verified: bool = False
) -> str | None:
    """Why a run without a failing finding still vouches for nothing, or not for all."""
    if outcome.ending is Ending.INTERRUPTED:
        return "the run was interrupted"
    if outcome.ending is Ending.HUNG:
        return "the program was ended, because a replay hung"
    if outcome.untraced:
        return (
            f"{quoted(outcome.untraced)} used torch but was not "
            "traced: a Python process needs gradlint installed, the PYTHONPATH that it inherits, "
            "and none of -I, -E and -S"
        )
    if outcome.status != 0:
        return f"the program {death(outcome.status)}"
    if require_verified and (unmet := unmet_requirement(report.summary)):
        return unmet
    return undecided(report.summary) or next(unchecked_expectations(report.summary), None)


def cut_lines(report: Report) -> Iterator[str]:
    """What `--verbose` adds: each cut that costs a parameter a part of its gradient."""
    cuts = [PartialCut(**each) for each in report.summary["partial_cuts"]]
    yield f"Saw {counted(len(cuts), 'partial cut')} of the graph{':' if cuts else '.'}"
    for cut in cuts:
        yield f"  {cut.place}: {cut.how} (behind it: {quoted(cut.parameters)})"


def summary_lines(report: Report) -> Iterator[str]:
    summary = counted_once(report.summary)
    if summary.get("stopped"):
        passes = f"{summary['steps']} backward pass{'es' * (summary['steps'] != 1)}"
        yield f"Stopped the program after {passes}; `--steps all` lets it finish."
    if summary["steps"]:
        updates = summary["optimiser_steps"]
        yield f"Saw {counted(updates, 'optimiser step')}." if updates else _NO_STEP
    if untraced := summary.get("untraced_steps"):
        yield f"Of the backward passes, {untraced} came before `--start-step` and went unchecked."
    if summary["watched"]:
        yield f"Of the backward passes, {summary['watched']} were only watched for NaN and Inf."
    if repeated := repeats(report.summary):
        yield repeated
    yield from coverage_lines(summary)
    split = [
        f"{summary[status.value]} {status.value}" for status in Status if summary[status.value]
    ]
    yield (
        f"Traced {counted(summary['nodes'], 'node')} in {counted(summary['steps'], 'step')}"
        f"{': ' if split else ''}{', '.join(split)}. "
        f"{conclusion(report)}"
    )
