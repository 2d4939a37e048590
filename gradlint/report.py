"""The result of a pass: its findings and its summary."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gradlint.findings import Finding, Severity
from gradlint.results.graph import GraphSummary

JSON_VERSION = 1


class GradientError(AssertionError):
    """Raised by `Report.raise_for_findings`. An undecided Function adds no finding to it."""

    def __init__(self, message: str, findings: list[Finding]) -> None:
        super().__init__(message)
        self.findings = findings


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    graphs: tuple[GraphSummary, ...] = field(default=(), repr=False, compare=False)
    """One for each traced process. For the visual report, and no part of the JSON document."""
    require_verified: bool = field(default=False, repr=False, compare=False)
    """Whether the trace was asked to decide every custom Function."""

    @property
    def atlases(self) -> tuple[GraphSummary, ...]:
        """The released name of `graphs`."""
        return self.graphs

    def failing(self, fail_on: Severity | str = Severity.WARNING) -> list[Finding]:
        threshold = Severity(fail_on)
        return [finding for finding in self.findings if finding.severity.reaches(threshold)]

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "findings": [finding.to_dict() for finding in self.findings],
            "summary": self.summary,
        }

    def raise_for_findings(
        self, fail_on: Severity | str = Severity.WARNING, *, require_verified: bool | None = None
    ) -> None:
        """Raise `GradientError` if any finding is at least as severe as `fail_on`.

        With `require_verified`, which by default is the trace's, an undecided custom Function
        raises it too.
        """
        from gradlint.output import coverage, render

        failing = self.failing(fail_on)
        message = render(Report(failing, self.summary), "full")
        is_required = self.require_verified if require_verified is None else require_verified
        if is_required and (undecided := self.summary.get("undecided_functions")):
            message += coverage.unmet_requirement(undecided)
        if message:
            raise GradientError(message, failing)

    def _repr_html_(self) -> str:
        """What a notebook shows: the visual report, in a frame of its own."""
        from gradlint.output.html import framed

        return framed(self)
