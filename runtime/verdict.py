"""The result of checking one call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradlint.findings import Severity
from gradlint.results.status import Status
from gradlint.runtime.codes import RuntimeRule
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.sites import Line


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

    @property
    def fails(self) -> bool:
        return (self.severity or self.rule.severity) is not Severity.NOTE


@dataclass
class Verdict:
    status: Status
    reason: str = ""
    """Why the call is not simply verified."""
    faults: list[Fault] = field(default_factory=list)
    second_order: Status | None = None
    saw_real_gradient: bool = True
    """False when the gradient that flowed was not finite, so only the formula was checked."""
    is_final: bool = False
    """An inconclusive verdict that no other precision would change."""

    def has_failed(self) -> bool:
        return self.status is Status.FAILED

    def doubt(self, reason: str) -> None:
        if self.status is Status.VERIFIED:
            self.status, self.reason, self.is_final = Status.INCONCLUSIVE, reason, True

    def add(self, fault: Fault | None) -> None:
        if fault is not None:
            self.faults.append(fault)
            if fault.fails:
                self.status, self.reason = Status.FAILED, ""
