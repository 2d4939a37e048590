"""One line to a finding."""

from __future__ import annotations

from gradlint.core.findings import Finding
from gradlint.output.text import BOLD, SEVERITY_STYLES, harmless, paint, position
from gradlint.results.report_data import ReportData


def render(report: ReportData, color: bool) -> str:
    return "".join(_line(finding, color) for finding in report.findings)


def _line(finding: Finding, color: bool) -> str:
    where = position(finding.location) if finding.location else harmless(finding.subject)
    label = paint(f"{finding.severity}[{finding.code}]", SEVERITY_STYLES[finding.severity], color)
    return f"{paint(where, BOLD, color)}: {label} {harmless(finding.message)}\n"
