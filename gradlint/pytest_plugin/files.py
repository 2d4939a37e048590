"""The report file and the baseline, which one process writes for all the workers."""

from __future__ import annotations

import base64
import dataclasses
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from gradlint import delivery
from gradlint.core.findings import Finding, in_source_order
from gradlint.merging import merge
from gradlint.output import render
from gradlint.pytest_plugin.choices import Choices
from gradlint.results.graph import GraphSummary, combined
from gradlint.results.process import Results

_GRAPHS_KEPT_APART = 200


def pack(counts: Results, findings: list[Finding]) -> str:
    """As text, because other plugins write a test's report as JSON."""
    return base64.b64encode(pickle.dumps((counts, findings))).decode()


class Files:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._total = Results()
        self._graphs: list[GraphSummary] = []
        self._findings: dict[tuple[object, ...], tuple[str, Finding]] = {}

    def add(self, test: str, packed: str) -> None:
        counts, findings = pickle.loads(base64.b64decode(packed))
        self._total.absorb(counts)
        if self._choices.output_format == "html":
            self._graphs.append(counts.graph)
            if len(self._graphs) > _GRAPHS_KEPT_APART:
                self._graphs = [combined(self._graphs)]
        for finding in findings:
            key = (finding.code, finding.severity, finding.location, finding.subject)
            # By name, so that the files do not depend on which worker was first.
            first, known = self._findings.get(key, (test, finding))
            stands = finding.also_at(known) if test < first else known.also_at(finding)
            self._findings[key] = (min(test, first), stands)

    def write(self, summary: Mapping[str, Any]) -> Iterator[str]:
        """Yields lines for the terminal. `summary` holds what only the whole run can tell."""
        choices, report = self._choices, merge([self._total])
        report.summary |= summary
        report.graphs = tuple(self._graphs)
        report.findings = in_source_order(
            dataclasses.replace(finding, evidence={**finding.evidence, "test": test})
            for test, finding in self._findings.values()
        )
        text = render(report, choices.output_format, fails=self._fails)
        if choices.output_file:
            delivery.write_report(choices.output_file, text)
            yield f"Wrote the report to {choices.output_file}."
        elif choices.output_format == "github":
            yield from text.splitlines()
        if choices.new_baseline:
            yield delivery.write_baseline(report, choices.new_baseline, None)[1]

    def _fails(self, finding: Finding) -> bool:
        return finding.severity.reaches(self._choices.threshold(finding.path or os.curdir))
