"""Explores the invented call that was chosen, and makes the Function's result of it."""

from __future__ import annotations

import collections
import dataclasses

from gradlint.core.findings import Finding
from gradlint.results.examination import Examination
from gradlint.results.process import Results
from gradlint.results.status import NodeGroup, Status
from gradlint.runtime.codes import unstated_precondition
from gradlint.runtime.examine.preconditions import Candidate
from gradlint.runtime.examine.stand_ins import faults_with_modules
from gradlint.runtime.examine.trial import TrialRunner
from gradlint.runtime.examine.witness import with_witness


def conclude(candidate: Candidate, trials: TrialRunner) -> Examination:
    spec, options = candidate.spec, trials.options
    origin = f"through `{spec.route.caller}`" if spec.route.caller else "invented"
    if candidate.restrictions:
        origin += f", where {candidate.restriction}"
    if candidate.doubt is not None:
        verdict = f"they may be to blame, as {candidate.doubt}"
        return _inconclusive(candidate.trial.results, candidate, trials, origin, verdict)
    # In full this time: a call that holds is explored, and one that fails is shrunk.
    again = trials.trial(spec.invocation(), **candidate.changes)
    trial = again if again.is_decided else candidate.trial
    results = trial.results
    results.findings = {key: with_witness(f, spec, options) for key, f in results.findings.items()}
    if dataclasses.replace(candidate, trial=trial).mismatches:
        return Examination(results, origin)
    if trial.statuses == {Status.VERIFIED}:
        results.absorb(faults_with_modules(spec, trials))
    if candidate.unrestricted is None:
        return Examination(results, origin)
    verdict = f"it is right if {candidate.restriction}"
    lines = " and ".join(f"`{line}`" for line in candidate.declarations())
    advice = f"if callers never pass others, say so with {lines}" if lines else ""
    return _inconclusive(results, candidate.unrestricted, trials, origin, verdict, advice)


def _inconclusive(
    results: Results,
    wrong: Candidate,
    trials: TrialRunner,
    origin: str,
    verdict: str,
    advice: str = "",
) -> Examination:
    """The mismatch of `wrong` becomes a note, with its witness. Faults of conduct stay."""
    rule, name, nodes = (
        unstated_precondition.RULE,
        trials.subject.callee.name,
        results.nodes.total(),
    )
    advice, mismatch = advice or rule.help, wrong.mismatches[0]
    reason = f"the gradient is wrong on invented inputs, but {verdict}; {advice}"
    results.findings = {k: f for k, f in results.findings.items() if f not in wrong.mismatches}
    results.nodes = collections.Counter({NodeGroup(Status.INCONCLUSIVE, name, reason): nodes})
    results.functions = {
        each: collections.Counter({Status.INCONCLUSIVE: nodes}) for each in results.functions
    }
    results.evidence = {}
    note: Finding = rule.finding(
        f"on invented inputs, {mismatch.message}; {verdict}",
        subject=mismatch.subject,
        location=mismatch.location,
        evidence={"code": mismatch.code, "witness": wrong.spec.script()},
        impact=rule.impact,
        help=advice,
    )
    if not trials.declarations.silence(rule, note, trials.subject.callee):
        results.add((rule.code, note.path, note.line), note)
    return Examination(results, origin, reason)
