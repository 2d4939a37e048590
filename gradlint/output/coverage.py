"""Words what a run checked, how finely, and what it left unchecked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gradlint.core.expectations import NOT_CHECKED
from gradlint.core.names import listed, quoted
from gradlint.output.text import counted, tally
from gradlint.results.coverage import counted_once, undecided
from gradlint.results.evidence import COVERAGE, JVP, VMAP, Answer
from gradlint.results.report_data import ReportData
from gradlint.results.status import Status

_REASONS_SHOWN = 6
_FUNCTIONS_SHOWN = 5
_OPEN = ("inconclusive", "skipped", "undecided_functions", "tracer_errors")


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def split(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts.items() if count) or "none"


def resolution_of(summary: Mapping[str, Any], function: str) -> float | None:
    resolution: float | None = summary.get("evidence", {}).get(function, {}).get("resolution")
    return resolution


def resolution_text(resolution: float) -> str:
    size = f"{100 * resolution:.2g}%" if 1e-3 <= resolution < 0.995 else f"{resolution:.1g}"
    return f"resolution {size}"


def function_counts(counts: Mapping[str, int], resolution: float | None) -> str:
    return split(counts) + ("" if resolution is None else f", {resolution_text(resolution)}")


def extent_of(summary: Mapping[str, Any], function: str) -> list[str]:
    """The domains within which a Function was checked, what never ran, and its other rules."""
    evidence = summary.get("evidence", {}).get(function, {})
    domains = [f"`{name}` {domain}" for name, domain in evidence.get("domains", {}).items()]
    facts = [f"checked only for {', '.join(domains)}"] if domains else []
    facts += [
        each["reason"]
        for each in evidence.get("checks", ())
        if each["check"] == COVERAGE and each["answer"] != Answer.HELD
    ]
    for rule in (JVP, VMAP):
        entries = [each for each in evidence.get("checks", ()) if each["check"] == rule]
        if worst := min(entries, key=lambda e: list(Answer).index(e["answer"]), default=None):
            is_open = worst["answer"] in (Answer.UNDECIDED, Answer.NOT_ASKED)
            facts.append(
                f"{rule} " + (f"not checked: {worst['reason']}" if is_open else worst["answer"])
            )
    return facts


def repeats(summary: Mapping[str, Any]) -> str | None:
    """What later steps added to the nodes that are counted."""
    again = summary.get("failed_again", {}).get("nodes", 0)
    if not (total := summary.get("repeated", 0) + again):
        return None
    outcome = f", of which {again} failed again" * bool(again)
    return (
        f"Later steps repeated a counted node (same line, same shapes) {counted(total, 'time')}"
        f"{outcome}."
    )


def gaps(summary: Mapping[str, Any]) -> Iterator[str]:
    """The parts of a trace for which having no finding means nothing."""
    if functions := list(summary.get("undecided_functions", ())):
        yield f"the custom Function{'s' * (len(functions) > 1)} {quoted(functions)} went undecided"
    if summary.get("stopped") and (unreached := summary.get("unreached_functions")):
        yield f"{quoted(unreached)} had not run yet"
    left = summary.get("inconclusive", 0) + summary.get("skipped", 0)
    if 2 * left > (nodes := counted_once(summary).get("nodes", 0)):
        yield f"{left} of {counted(nodes, 'node')} went undecided"
    if patterns := summary.get("unmatched_only"):
        yield f"`--only` matched nothing with {quoted(patterns)}"
    yield from unchecked_expectations(summary)
    if summary.get("optimisers") and not summary.get("optimiser_steps"):
        yield "no optimiser stepped"
    if errors := sum(summary.get("tracer_errors", {}).values()):
        yield f"the tracer failed {counted(errors, 'time')}"


def unchecked_expectations(summary: Mapping[str, Any]) -> Iterator[str]:
    for (flag, status, _), modules in _expectations(summary).items():
        if status == NOT_CHECKED:
            yield f"{flag} was not checked{_in_modules(modules)}"


def hidden(report: ReportData) -> Iterator[str]:
    """What was found, and is not shown."""
    summary = counted_once(report.summary)
    if summary.get("baselined"):
        yield f"the baseline hid {counted(summary['baselined'], 'finding')}"
    elif summary.get("failed") and not report.failing():
        yield f"{counted(summary['failed'], 'node')} failed under a rule that is silenced"


def shortfall(summary: Mapping[str, Any]) -> str | None:
    """The command says how its program ended; a block has only its counts."""
    return summary.get("incomplete") or (undecided(summary) if "nodes" in summary else None)


def conclusion(report: ReportData) -> str:
    """ "Found no problems" is kept for a trace that needs no reservation."""
    reservations = " and ".join([*hidden(report), *gaps(report.summary)])
    if report.findings:
        return f"Found {tally(report.findings)}{f'; {reservations}' if reservations else ''}."
    if reservations or shortfall(report.summary):
        return f"No findings to show, but {reservations or 'the trace is incomplete'}."
    return "Found no problems."


def unverified_list(functions: Mapping[str, str]) -> str:
    """The failure of a block or a test that requires every custom Function to be decided."""
    lines = [f"  {name}: {reason}" for name, reason in functions.items()]
    heading = f"{counted(len(lines), 'custom Function')} ran and could not be verified:"
    return "\n".join([heading, *lines])


def doubts(summary: Mapping[str, Any]) -> str:
    """The failure of `verify` where it left something undecided; empty if it did not."""
    is_open = any(summary[key] for key in _OPEN)
    if not (is_open or undecided(summary)):
        return ""
    lines = list(coverage_lines(summary)) or ["no output is computed in a way that has a gradient"]
    return "\n  ".join(["the call could not be verified:", *lines])


def coverage_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    groups = _by_reason(summary)
    for (status, reason), entries in groups[:_REASONS_SHOWN]:
        callees = listed([callee for callee in entries if callee])
        yield f"{sum(entries.values())} {status}: {callees}{': ' * bool(callees)}{reason}"
    if rest := sum(sum(entries.values()) for _, entries in groups[_REASONS_SHOWN:]):
        yield f"{rest} more not verified; the JSON report gives every reason"
    yield from _function_lines(summary, {reason for (_, reason), _ in groups[:_REASONS_SHOWN]})
    if summary.get("stopped") and (unreached := summary.get("unreached_functions")):
        yield f"Not checked, as no backward had reached them before the stop: {quoted(unreached)}"
    for pattern in summary["unmatched_only"]:
        yield (
            f"`--only {pattern}` matched no call that backward reached; give `custom`, "
            "the name of an op or Function, or a module path such as `blocks.3`"
        )
    for (flag, status, reason), modules in _expectations(summary).items():
        verb = f"was {status}" if status == NOT_CHECKED else status
        yield f"{flag} {verb}{_in_modules(modules)}{': ' * bool(reason)}{reason}"
    yield from tracer_errors(summary)


def tracer_errors(summary: Mapping[str, Any]) -> Iterator[str]:
    for error, times in summary.get("tracer_errors", {}).items():
        yield f"The tracer failed {counted(times, 'time')}, and may have missed calls: {error}"


def _expectations(summary: Mapping[str, Any]) -> dict[tuple[str, str, str], list[str]]:
    """The modules for each flag, status and reason."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for entry in summary.get("expectations", ()):
        flag = f"`--expect-{entry['expect']} {entry['target']}`"
        modules = groups.setdefault((flag, entry["status"], entry["reason"]), [])
        modules += [entry["module"]] if entry["module"] else []
    return groups


def _in_modules(modules: Sequence[str]) -> str:
    return f" in {quoted(modules)}" if modules else ""


def _by_reason(summary: Mapping[str, Any]) -> list[tuple[tuple[str, str], dict[str, int]]]:
    """The nodes of each callee, so that a reason which many ops share is spelt out once."""
    groups: dict[tuple[str, str], dict[str, int]] = {}
    for entry in summary["reasons"]:
        if entry["status"] != Status.SURROGATE:
            nodes = groups.setdefault((entry["status"], entry["cause"]), {})
            nodes[entry["subject"]] = entry["nodes"]
    return sorted(groups.items(), key=lambda group: -sum(group[1].values()))


def _function_lines(summary: Mapping[str, Any], already_said: set[str]) -> Iterator[str]:
    """One line for each Function: first the undecided, then the unverified, then the coarsest."""
    counts, reasons = counted_once(summary)["custom_functions"], summary["undecided_functions"]

    def concern(name: str) -> tuple[bool, bool, float]:
        is_verified = set(counts.get(name, ())) == {Status.VERIFIED.value}
        return name not in reasons, is_verified, -(resolution_of(summary, name) or 0.0)

    names = sorted({**counts, **reasons, **summary.get("evidence", {})}, key=concern)
    for name in names[:_FUNCTIONS_SHOWN]:
        facts = []
        if name in counts:
            facts.append(function_counts(counts[name], resolution_of(summary, name)))
        facts += extent_of(summary, name)
        if name in reasons and reasons[name] not in already_said:
            facts.append(f"undecided: {reasons[name]}")
        yield f"{name}: {'; '.join(facts) or 'undecided'}"
    if rest := names[_FUNCTIONS_SHOWN:]:
        resolutions = [each for name in rest if (each := resolution_of(summary, name)) is not None]
        more = counted(len(rest), "more custom Function")
        if len(resolutions) == len(rest) and reasons.keys().isdisjoint(rest):
            more += f", at {resolution_text(max(resolutions))} or finer"
        yield f"{more}; the JSON report lists each"
