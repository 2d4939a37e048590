"""GitLab's Code Quality report."""

from __future__ import annotations

import json

from gradlint.core.findings import Severity
from gradlint.output.hosted import placed
from gradlint.output.text import encodable
from gradlint.results.report_data import ReportData

_SEVERITIES = {Severity.ERROR: "critical", Severity.WARNING: "major", Severity.NOTE: "info"}


def render(report: ReportData, color: bool) -> str:
    issues = [
        {
            "description": encodable(f"{entry.finding.code}: {entry.message}"),
            "check_name": entry.finding.code,
            "fingerprint": entry.fingerprint,
            "severity": _SEVERITIES[entry.finding.severity],
            "location": {
                "path": encodable(entry.path),
                "lines": {"begin": entry.line, "end": entry.span.end_line if entry.span else 1},
            },
        }
        for entry in placed(report)
    ]
    return json.dumps(issues, indent=2) + "\n"
