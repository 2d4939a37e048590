"""The result of a pass: its findings and its summary."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gradlint.findings import Finding, Severity
from gradlint.results.graph import GraphSummary

JSON_VERSION = 1


class GradientError(AssertionError):
    """Raised by `Report.raise_for_findings`."""

    def __init__(self, message: str, findings: list[Finding]) -> None:
        super().__init__(message)
        self.findings = findings


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    graphs: tuple[GraphSummary, ...] = field(default=(), repr=False, compare=False)
    """One for each traced process. For the visual report, and no part of the JSON document."""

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

    def raise_for_findings(self, fail_on: Severity | str = Severity.WARNING) -> None:
        """Raise `GradientError` if any finding is at least as severe as `fail_on`."""
        from gradlint.output import render

        if failing := self.failing(fail_on):
            raise GradientError(render(Report(failing, self.summary), "full"), failing)

    def _repr_html_(self) -> str:
        """What a notebook shows: the visual report, in a frame of its own."""
        from gradlint.output.html import framed

        return framed(self)
