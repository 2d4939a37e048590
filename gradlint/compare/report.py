"""Makes the report of a comparison, and the words that sum it up."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from gradlint.compare.findings import finding_of, percent
from gradlint.compare.procedure import Outcome
from gradlint.compare.runs import Runner
from gradlint.core.names import quoted
from gradlint.output.coverage import hidden
from gradlint.output.text import counted, tally
from gradlint.report import Report
from gradlint.runtime.compare.differences import Comparison, Difference, Stage, steps_of
from gradlint.runtime.compare.matching import Weight, covers
from gradlint.runtime.compare.recording import Log

_STATUSES = ("equal", "different", "unmatched", "undecided")


def report_of(outcome: Outcome, reference: Runner, candidate: Runner) -> Report:
    comparison = outcome.comparison
    layers = list(_layers(comparison, is_void=bool(outcome.obstacle))) if comparison else []
    counts = Counter(layer["status"] for layer in layers)
    gaps = [outcome.obstacle, reference.failure, candidate.failure]
    findings = []
    if comparison and not outcome.obstacle:
        gaps += _gaps(comparison, layers)
        findings = [finding_of(comparison.first, outcome.cause)] if outcome.cause else []
    summary = {
        "steps": len({each.step for each in comparison.differences}) if comparison else 0,
        "parameters": len(layers),
        **{status: counts[status] for status in _STATUSES},
        "at_backward": bool(comparison and comparison.reference.first.at_backward),
        "precision": comparison and comparison.precision,
        "alignments": outcome.alignments,
        "runs": reference.runs + candidate.runs,
        "layers": layers,
        "incomplete": next(filter(None, gaps), None),
    }
    return Report(findings, summary)


def _trained(log: Log) -> list[Weight]:
    """The weights that had a gradient in some step."""
    norms = [each.norms_at_step for each in log.passes]
    return [
        weight
        for weight in log.weights
        if log.steps.get(weight.index)
        and any(each.get(weight.index, not log.at_backward) for each in norms or [{}])
    ]


def _layers(comparison: Comparison, *, is_void: bool) -> Iterator[dict[str, Any]]:
    """One entry for each parameter. `is_void`: the programs could not be compared."""
    by_name = defaultdict(list)
    for each in comparison.differences:
        by_name[each.weight.name].append(each)
    unmatched, undecided = dict(_unmatched(comparison)), comparison.undecided
    for name, differences in by_name.items():
        is_different = any(each.is_significant for each in differences)
        if name in unmatched and not is_different:
            continue  # Only some of its elements have partners.
        unmatched.pop(name, None)
        status = "different" if is_different else "equal"
        if is_void or (not is_different and differences[0].weight.index in undecided):
            status = "undecided"
        own = comparison.candidate.logs[differences[0].rank].weights[differences[0].link.own]
        entry = {"name": name, "candidate": own.name, "status": status}
        yield entry | {stage.name.lower(): _worst(differences, stage) for stage in Stage}
    for name, role in unmatched.items():
        yield {"name": name, "only_in": role, "status": "unmatched"}


def _worst(differences: Sequence[Difference], stage: Stage) -> dict[str, float] | None:
    """The first step beyond its limit, or else the one that came nearest."""
    measured = [each for each in differences if each.stage is stage and each.scale]
    significant = next((each for each in measured if each.is_significant), None)
    worst = significant or max(measured, key=lambda e: e.distance / e.limit, default=None)
    if worst is None:
        return None
    return {"step": worst.step, "difference": worst.share, "limit": worst.resolution}


def _unmatched(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """The name of each trained weight that has no partner, and the program that holds it."""
    reference, candidate = comparison.reference, comparison.candidate
    links = defaultdict(list)
    for rank, log in candidate.logs.items():
        weights = reference.logs[reference.partner_of(rank)].weights
        for link in log.links:
            links[_identity(weights[link.reference])].append(link)
    for log in reference.logs.values():
        left = (w for w in _trained(log) if not covers(links[_identity(w)], w))
        yield from ((weight.name, "reference") for weight in left)
    for log in candidate.logs.values():
        own = {link.own for link in log.links}
        left = (w for w in _trained(log) if w.index not in own and w.is_parameter)
        yield from ((weight.name, "candidate") for weight in left)


def _identity(weight: Weight) -> object:
    """The same for the replicas and the shards of one weight."""
    return weight.name, None if weight.is_sharded else weight.initial


def _gaps(comparison: Comparison, layers: Sequence[dict[str, Any]]) -> Iterator[str]:
    """What was not compared, although the programs could be."""
    reference, candidate = comparison.reference, comparison.candidate
    named = {s: [each["name"] for each in layers if each["status"] == s] for s in _STATUSES}
    if named["unmatched"]:
        yield f"no partner was found for {quoted(named['unmatched'])}"
    if not comparison.gradients:
        yield "no step had a gradient that was finite and not zero"
    if named["undecided"]:
        yield f"rounding alone moves the gradient of {quoted(named['undecided'])} by its whole size"
    if candidate.steps < reference.steps:
        yield f"the candidate made only {candidate.steps} of {counted(reference.steps, 'step')}"
    compared = Counter(
        (each.rank, each.link) for each in comparison.differences if each.stage is Stage.UPDATE
    )
    for rank, log in candidate.logs.items():
        partner = reference.partner_of(rank)
        for link in log.links:
            if compared[rank, link] < len(steps_of(reference, partner, link.reference)):
                name = reference.logs[partner].weights[link.reference].name
                yield f"not every update of `{name}` was seen in both programs"


def summary_lines(report: Report) -> Iterator[str]:
    summary = report.summary
    yield from summary["alignments"]
    for role in ("reference", "candidate"):
        if names := [each["name"] for each in summary["layers"] if each.get("only_in") == role]:
            yield f"Only the {role} has {quoted(names)}."
    equal = [each for each in summary["layers"] if each["status"] == "equal"]
    if limits := [each["gradient"]["limit"] for each in equal if each["gradient"]]:
        yield (
            f"The equal gradients agree to within {percent(max(limits))}, "
            f"which the rounding of {summary['precision']} explains."
        )
    split = ", ".join(f"{summary[status]} {status}" for status in _STATUSES if summary[status])
    steps = counted(summary["steps"], "step") + " without an optimiser" * summary["at_backward"]
    yield (
        f"Compared {counted(summary['parameters'], 'parameter')} in {steps}"
        f"{': ' if split else ''}{split}. {_conclusion(report)}"
    )


def _conclusion(report: Report) -> str:
    if report.findings:
        return f"Found {tally(report.findings)}."
    if report.summary["different"]:
        return f"No findings to show, but {next(hidden(report), 'a difference is silenced')}."
    return (
        "The comparison is incomplete." if report.summary["incomplete"] else "Found no difference."
    )
