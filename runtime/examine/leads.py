"""Checks a Function on an invented call. A mismatch there is a lead, until nothing explains it."""

from __future__ import annotations

import collections
import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradlint.core.domains import OF_MATRICES, Declared, spelled
from gradlint.core.findings import Finding
from gradlint.results.examination import Examination
from gradlint.results.process import Results
from gradlint.results.status import Status
from gradlint.runtime.codes import (
    function_misuse,
    gradient_overwritten,
    input_overwritten,
    latent_fault,
    output_kept_alive,
    stale_state,
    unstated_precondition,
)
from gradlint.runtime.domains import resolve
from gradlint.runtime.examine.trial import Trial, TrialRunner
from gradlint.runtime.examine.witness import with_witness
from gradlint.runtime.search.invent.attempt import Attempt, Runner, Stage
from gradlint.runtime.search.invent.call_spec import CallSpec
from gradlint.runtime.search.invent.contracts import contracts_of
from gradlint.runtime.search.invent.entry_points import EntryPoints
from gradlint.runtime.search.invent.restrictions import (
    Restriction,
    constants_of,
    named_in,
    restrictions_of,
)
from gradlint.runtime.search.invent.screening import plain_gap

_OF_ANY_INPUT = frozenset(
    each.RULE.code
    for each in (
        function_misuse,
        gradient_overwritten,
        input_overwritten,
        output_kept_alive,
        stale_state,
    )
)
"""Faults of conduct, which other values would not excuse."""
_SMALL_GAP, _SHARE_LEFT = 0.02, 0.2
"""A restriction that plainly leaves more than both, of the slope and of the gap, is not traced."""
_MOST_RETRIES = 3
"""Restrictions tried for a call that was only undecided."""


@dataclass(frozen=True)
class Candidate:
    """A call spec, and what a quick trial of it showed."""

    spec: CallSpec
    trial: Trial
    changes: dict[str, Any] = field(default_factory=dict)
    """To the options of the trace."""
    restriction: str | None = None
    assumed: tuple[str, ...] = ()
    """The domains that the restriction names."""
    doubt: str | None = None
    """Why its mismatch proves nothing."""
    explained: tuple[CallSpec, Finding] | None = None
    """The mismatch that the restriction explains."""

    @property
    def mismatches(self) -> list[Finding]:
        return [each for each in self.trial.failing if each.code not in _OF_ANY_INPUT]

    @property
    def patterns(self) -> set[object]:
        return {each.evidence.get("pattern") for each in self.mismatches}

    @property
    def lacks_gradient(self) -> bool:
        formula = (each for each in self.mismatches if each.code != latent_fault.RULE.code)
        return any(each.evidence.get("pattern") in ("none", "zero") for each in formula)

    @property
    def is_suspect(self) -> bool:
        """An excuse may also be that of a mismatch which only the inputs caused."""
        return bool(self.mismatches) or Status.SURROGATE in self.trial.statuses

    @property
    def is_settled(self) -> bool:
        return self.trial.is_decided and self.doubt is None


class PreconditionSearch:
    def __init__(self, bench: TrialRunner, routes: EntryPoints, runner: Runner) -> None:
        self._bench, self._routes, self._runner = bench, routes, runner

    def follow(self, attempt: Attempt) -> Candidate:
        lead = self._quickly(attempt.spec)
        if lead.is_settled and not lead.is_suspect:
            return lead
        if lead.mismatches and attempt.has_neighbours:
            # Functions with a convention of their own are exact only together.
            together = self._quickly(attempt.spec, only=("custom",))
            if together.is_settled and not together.mismatches:
                return together
        lead, attempt = self._on_premises(lead, attempt)
        if lead.restriction and lead.is_settled and not lead.mismatches:
            return lead
        restrictions = restrictions_of(attempt.spec, self._routes.handling)
        tried, gap = {attempt.spec.program}, plain_gap(attempt.spec, lead.assumed)
        is_scaled = lead.patterns == {"factor"}
        contracts = contracts_of(attempt, self._routes, self._runner, is_scaled=is_scaled)
        doubt = next(contracts, None) if lead.mismatches else None
        for restriction in restrictions:
            is_new = restriction.spec.program not in tried or restriction.domain is not None
            is_excused = lead.is_settled and not lead.mismatches
            if not is_new or (is_excused and restriction.domain not in OF_MATRICES):
                continue
            tried.add(restriction.spec.program)
            if restricted := self._within(restriction, lead, gap):
                return restricted
            if time.monotonic() > self._runner.deadline:
                doubt = (
                    doubt or "time ran out before all restrictions were tried; raise `--timeout`"
                )
                break
            if not lead.is_suspect and len(tried) > _MOST_RETRIES:
                break
        return dataclasses.replace(lead, doubt=doubt if lead.mismatches else None)

    def _on_premises(self, lead: Candidate, attempt: Attempt) -> tuple[Candidate, Attempt]:
        """Adopts the restrictions that the code itself suggests, though a mismatch may remain."""
        named = named_in(attempt.spec) if lead.mismatches else None
        if named and (other := self._runner.run(named.spec)).stage is Stage.ALIVE:
            lead, attempt = self._restricted(named, other, lead), other
        for restriction in constants_of(attempt.spec) if lead.lacks_gradient else ():
            if (other := self._runner.run(restriction.spec)).stage is Stage.ALIVE:
                found = self._restricted(restriction, other, lead)
                if found.is_settled and not found.lacks_gradient:
                    return found, other
        return lead, attempt

    def _within(self, restriction: Restriction, lead: Candidate, gap: float) -> Candidate | None:
        """None unless the restriction settles the lead."""
        attempt = self._runner.run(restriction.spec)
        if attempt.stage is not Stage.ALIVE:
            return None
        if restriction.may_be_screened:
            domains = (*lead.assumed, *filter(None, [restriction.domain]))
            if plain_gap(restriction.spec, domains) > max(_SMALL_GAP, _SHARE_LEFT * gap):
                return None
        found = self._restricted(restriction, attempt, lead)
        # A mismatch that merely looks deliberate on other values is not explained.
        is_excuse = lead.is_suspect and Status.SURROGATE in found.trial.statuses
        if found.mismatches or not found.is_settled or (is_excuse and restriction.may_be_screened):
            return None
        return found

    def _restricted(self, restriction: Restriction, attempt: Attempt, lead: Candidate) -> Candidate:
        assumed = (*lead.assumed, *filter(None, [restriction.domain]))
        met = tuple(each for domain in assumed for each in _domains_met(attempt, domain))
        name = self._bench.subject.callee.name
        return dataclasses.replace(
            self._quickly(restriction.spec, assumed_domains=((name, met),)),
            restriction=", and ".join(filter(None, [lead.restriction, restriction.words])),
            assumed=assumed,
            explained=lead.explained or next(((lead.spec, f) for f in lead.mismatches), None),
        )

    def _quickly(self, spec: CallSpec, **changes: Any) -> Candidate:
        trial = self._bench.trial(spec.invocation(), **changes, explore=False, repro=None)
        return Candidate(spec, trial, changes)

    def conclude(self, lead: Candidate) -> Examination:
        spec, options = lead.spec, self._bench.options
        caller = spec.route.caller
        origin = f"through `{caller}`" if caller else "invented"
        origin += f", where {lead.restriction}" * bool(lead.restriction)
        if lead.doubt is not None:
            return self._doubted(lead, origin)
        is_mismatch = bool(lead.mismatches)
        changes: dict[str, Any] = {**lead.changes, "explore": options.explore and not is_mismatch}
        is_done = is_mismatch and options.repro is None
        trial = lead.trial if is_done else self._bench.trial(spec.invocation(), **changes)
        results = (trial if trial.is_decided else lead.trial).results
        results.findings = {
            key: with_witness(each, spec, options) for key, each in results.findings.items()
        }
        if lead.explained is not None and not is_mismatch:
            domains = [each for _, some in changes.get("assumed_domains", ()) for each in some]
            help = " ".join(spelled(*each) for each in domains)
            help = help and f"if callers never pass others, declare `# gradlint: {help}`"
            self._note(results, *lead.explained, f"it is right if {lead.restriction}", help)
        return Examination(results, origin)

    def _doubted(self, lead: Candidate, origin: str) -> Examination:
        results, name = lead.trial.results, self._bench.subject.callee.name
        reason = f"the gradient is wrong on invented inputs, but {lead.doubt}"
        first, count = lead.mismatches[0], results.nodes.total()
        results.findings = {k: f for k, f in results.findings.items() if f not in lead.mismatches}
        results.nodes = collections.Counter({(Status.INCONCLUSIVE, f"{name}: {reason}"): count})
        results.functions = {
            each: collections.Counter({Status.INCONCLUSIVE: count}) for each in results.functions
        }
        results.evidence = {}
        self._note(results, lead.spec, first, f"they may be to blame, as {lead.doubt}")
        return Examination(results, origin, reason)

    def _note(
        self, results: Results, spec: CallSpec, mismatch: Finding, verdict: str, help: str = ""
    ) -> None:
        rule = unstated_precondition.RULE
        note = rule.finding(
            f"on invented inputs, {mismatch.message}; {verdict}",
            subject=mismatch.subject,
            location=mismatch.location,
            evidence={"code": mismatch.code, "witness": spec.script()},
            impact=rule.impact,
            help=help or rule.help,
        )
        if not self._bench.declarations.silence(rule, note, self._bench.subject.callee):
            results.add((rule.code, note.path, note.line), note)


def _domains_met(attempt: Attempt, domain: str) -> Declared:
    """A caller may pass a restricted tensor on under any name."""
    return tuple(
        (name, (domain,))
        for name, value in attempt.arguments.items()
        if isinstance(value, Tensor) and value.requires_grad and resolve([domain], value)
    )
