"""The evidence on one call, and the status that follows from it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradlint.core.findings import Severity
from gradlint.results.evidence import FORMULA, Answer
from gradlint.results.status import Status
from gradlint.runtime.codes import RuntimeRule
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.sites import Line

REAL_STEP = "real step"
SECOND_DERIVATIVE = "second derivative"
RECOMPUTATION = "recomputation"
REFERENCE = "reference"
_PROOFS = ("", FORMULA, SECOND_DERIVATIVE, RECOMPUTATION, REFERENCE)
"""Evidence is named only once its check has ended. A checkpoint has no formula of its own."""
_UNASKED = "its formula was not checked; please report that"


@dataclass(frozen=True)
class Fault:
    """A finding that has yet to be placed in the source."""

    rule: RuntimeRule
    message: str
    evidence: Mapping[str, Any] = field(default_factory=dict)
    help: str | None = None
    severity: Severity | None = None
    line: Line | None = None
    """The line that raised, or wrote."""
    culprit: Callee | None = None
    """The Function at fault, when that is not the one in which the symptom showed."""
    input_index: int | None = None
    related: tuple[tuple[Line | None, str], ...] = ()
    is_latent: bool = False
    """A hazard that did no harm to this run's gradients."""
    variant: Call | None = None
    """The call that showed it, when that is one which gradlint made from the real one."""

    @property
    def fails(self) -> bool:
        return (self.severity or self.rule.severity) is not Severity.NOTE


@dataclass(frozen=True)
class Evidence:
    """What one check showed of one input."""

    answer: Answer
    index: int | None = None
    """None stands for all the inputs."""
    resolution: float | None = None
    """The smallest relative error that would have shown. None where both sides were zero."""
    reason: str = ""
    fault: Fault | None = None
    is_final: bool = False
    """Left undecided by something that no other precision would change."""
    is_declared: bool = False
    """Excused by what the user has declared, and not by a shape that gradlint recognised."""
    learnt_domain: str | None = None
    """The check held only within this domain, which the real call was seen to keep to."""
    check: str = ""

    @property
    def fails(self) -> bool:
        return self.answer is Answer.FAILED and (self.fault is None or self.fault.fails)

    @property
    def is_decisive(self) -> bool:
        """Whether it shows this call's gradient to be wrong, and not only at risk."""
        return self.fails and not (self.fault and self.fault.is_latent)


def held(
    index: int | None = None, resolution: float | None = None, *, reason: str = ""
) -> Evidence:
    return Evidence(Answer.HELD, index, resolution, reason)


def failed(fault: Fault) -> Evidence:
    return Evidence(Answer.FAILED, fault.input_index, fault=fault)


def excused(reason: str, index: int | None = None, note: Fault | None = None) -> Evidence:
    return Evidence(Answer.EXCUSED, index, reason=reason, fault=note)


def declared(reason: str, index: int | None = None) -> Evidence:
    return Evidence(Answer.EXCUSED, index, reason=reason, is_declared=True)


def undecided(reason: str, index: int | None = None, *, is_final: bool = False) -> Evidence:
    return Evidence(Answer.UNDECIDED, index, reason=reason, is_final=is_final)


def not_asked(reason: str) -> Evidence:
    return Evidence(Answer.NOT_ASKED, reason=reason)


def status_of(evidence: Sequence[Evidence]) -> tuple[Status, str]:
    """With the reason why the call is not simply verified or failed."""
    failures = [each for each in evidence if each.fails]
    # A hazard says nothing of the formula, so it must not hide that the formula was undecided.
    if any(each.is_decisive for each in failures):
        return Status.FAILED, ""
    reasons = {each.answer: each.reason for each in reversed(evidence)}
    if Answer.UNDECIDED in reasons:
        return Status.INCONCLUSIVE, reasons[Answer.UNDECIDED]
    if failures:
        return Status.FAILED, ""
    if Answer.EXCUSED in reasons:
        return Status.SURROGATE, reasons[Answer.EXCUSED]
    # The other checks hold backward against itself, which a wrong one passes too.
    proof = [each for each in evidence if each.check in _PROOFS]
    unasked = [each for each in proof if each.answer is Answer.NOT_ASKED]
    if unasked or not any(each.answer is Answer.HELD for each in proof):
        return Status.SKIPPED, unasked[0].reason if unasked else _UNASKED
    return Status.VERIFIED, ""


@dataclass(frozen=True)
class Verdict:
    evidence: Sequence[Evidence]

    @classmethod
    def of(cls, *evidence: Evidence, check: str = FORMULA) -> Verdict:
        """A verdict that rests on a single check."""
        return cls([dataclasses.replace(each, check=check) for each in evidence])

    @property
    def status(self) -> Status:
        return self._status[0]

    @property
    def reason(self) -> str:
        return self._status[1]

    @functools.cached_property
    def _status(self) -> tuple[Status, str]:
        # The second derivative has nodes of its own, which its doubts belong to.
        return status_of([e for e in self.evidence if e.check != SECOND_DERIVATIVE or e.fails])

    @property
    def faults(self) -> list[Fault]:
        """One fault may stand for several inputs."""
        return list({id(e.fault): e.fault for e in self.evidence if e.fault is not None}.values())

    @property
    def undeclared_excuse(self) -> str | None:
        """Why it counts as a surrogate, if no declaration says so."""
        excuses = [each for each in self.evidence if each.answer is Answer.EXCUSED]
        reason = next((each.reason for each in excuses if not each.is_declared), None)
        return reason if self.status is Status.SURROGATE else None

    def on(self, check: str) -> list[Evidence]:
        return [each for each in self.evidence if each.check == check]
