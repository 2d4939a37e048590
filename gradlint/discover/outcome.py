"""Makes one report of the examinations."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

from gradlint.core.extent import Extent
from gradlint.core.names import quoted
from gradlint.discover.inventory import Case, PackageOutcome
from gradlint.merging import merge
from gradlint.report import Report
from gradlint.results.evidence import COVERAGE, Answer
from gradlint.results.exit_status import unmet_requirement
from gradlint.results.process import Results
from gradlint.results.status import NodeGroup, Status
from gradlint.results.undecided import undecided_functions

_WORST_FIRST = (
    Status.FAILED,
    Status.INCONCLUSIVE,
    Status.SKIPPED,
    Status.SURROGATE,
    Status.VERIFIED,
)


def report_of(outcome: PackageOutcome) -> Report:
    results = [_own_results(case) for case in outcome.cases]
    report, setting = merge(results), outcome.setting
    tested = {c.key: _entry(c, each) for c, each in zip(outcome.cases, results, strict=True)}
    report.summary |= {
        "tested": tested,
        "undecided_functions": {key: e["reason"] for key, e in tested.items() if e["reason"]},
        "steps": sum(each.steps for each in results),
        "device": setting and setting.device,
        "triton_interpreter": bool(setting and setting.interprets_triton),
        "torch": setting and setting.torch_version,
        "held_back": outcome.undone.to_dict(),
    }
    del report.summary["failed_again"]  # Here the steps are trials, and none repeats another.
    return report


def shortfall(report: Report, outcome: PackageOutcome, *, require_verified: bool) -> str | None:
    """Why a run without a failing finding still vouches for nothing, or not for all."""
    summary = report.summary
    if outcome.is_interrupted:
        return "the run was interrupted"
    if not summary["tested"]:
        return "the targets define no custom Function or op with a backward, so nothing was checked"
    if require_verified and (unmet := unmet_requirement(summary)):
        return unmet
    if doubtful := [
        key for key, entry in summary["tested"].items() if entry["verdict"] == Status.INCONCLUSIVE
    ]:
        return f"{quoted(doubtful)} ran and could not be decided"
    decided = (Status.VERIFIED, Status.FAILED, Status.SURROGATE)
    if not any(each.get(s.value) for each in summary["custom_functions"].values() for s in decided):
        return "no Function could be decided"
    return None


def _name_in(case: Case) -> str | None:
    """The name under which its own calls were counted."""
    functions = case.examination.results.functions
    return next((n for n in (case.listed.name, case.listed.definition) if functions.get(n)), None)


def _own_results(case: Case) -> Results:
    """Under the case's key, and without the Functions that merely ran beside it."""
    results, name = case.examination.results, _name_in(case)
    extent = Extent(functions=frozenset([case.key]))
    own = dataclasses.replace(
        results,
        findings={k: dataclasses.replace(f, extent=extent) for k, f in results.findings.items()},
        functions={case.key: collections.Counter(results.functions[name] if name else ())},
        evidence={case.key: results.evidence[name]} if name in results.evidence else {},
        undeclared={case.key: results.undeclared[name]} if name in results.undeclared else {},
        nodes=results.nodes.copy(),
        only_matches={},
        unrecorded={},
        optimisers=0,
    )
    if name is None or case.has_crashed:
        own.functions[case.key][Status.SKIPPED] += 1
        own.nodes[NodeGroup(Status.SKIPPED, case.key, _reason(case) or "")] += 1
    return own


def _reason(case: Case) -> str | None:
    examination, name = case.examination, _name_in(case)
    if name is None or case.has_crashed:
        return examination.reason or "no backward pass reached it"
    found = undecided_functions(examination.results, [examination.results]).get(name)
    return found and (examination.reason or found)


def _entry(case: Case, results: Results) -> dict[str, Any]:
    counts = results.functions[case.key]
    verdict = next(status for status in _WORST_FIRST if counts[status])
    if verdict is Status.SKIPPED and counts[verdict] < counts.total():
        verdict = Status.INCONCLUSIVE
    covered = results.evidence.get(case.key, {}).get((COVERAGE, None))
    needs_example = case.was_searched and not (_name_in(case) or case.examination.needs_gpu)
    return {
        "verdict": verdict.value,
        "origin": case.examination.origin,
        "reason": None if verdict is Status.FAILED else _reason(case),
        "uncovered": covered.reason if covered and covered.answer is not Answer.HELD else None,
        "name": case.listed.name,
        "parameters": list(case.listed.parameters),
        "needs_example": needs_example,
    }
