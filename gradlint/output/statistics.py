"""`--statistics`: the number of findings for each rule, the most frequent first."""

from __future__ import annotations

from collections import Counter

from gradlint.results.report_data import ReportData


def render(report: ReportData) -> str:
    counts = Counter((finding.code, finding.name) for finding in report.findings)
    rows = sorted(counts.items(), key=lambda row: (-row[1], row[0]))
    width = len(str(max(counts.values(), default=0)))
    return "".join(f"{count:>{width}}  {code}  {name}\n" for (code, name), count in rows)
