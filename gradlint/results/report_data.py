"""What a report holds, which is all that an output format sees."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gradlint.core.findings import Finding, Severity
from gradlint.results.graph import GraphSummary

JSON_VERSION = 1


@dataclass
class ReportData:
    findings: list[Finding] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    graphs: tuple[GraphSummary, ...] = field(default=(), repr=False, compare=False)
    """One for each traced process. For the visual report, and no part of the JSON document."""
    require_verified: bool = field(default=False, repr=False, compare=False)
    """Whether the trace was asked to decide every custom Function."""

    def failing(self, fail_on: Severity | str = Severity.WARNING) -> list[Finding]:
        threshold = Severity(fail_on)
        return [finding for finding in self.findings if finding.severity.reaches(threshold)]

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "findings": [finding.to_dict() for finding in self.findings],
            "summary": self.summary,
        }
