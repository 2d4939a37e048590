"""The delivery of a report, as the options that both passes take ask for it."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TextIO

from gradlint import delivery
from gradlint.cli import console
from gradlint.config import Settings, settings_for
from gradlint.core.findings import Finding, Severity
from gradlint.output import TEXT_FORMATS, render, statistics
from gradlint.output.text import counted, harmless
from gradlint.report import Report

if TYPE_CHECKING:
    from gradlint.config.baseline import Baseline


@dataclass(frozen=True)
class Selection:
    """The command line's choice of rules."""

    select: tuple[str, ...] | None
    ignore: tuple[str, ...]
    extend_select: tuple[str, ...]
    per_file_ignores: Mapping[str, tuple[str, ...]]

    def over(self, settings: Settings) -> Settings:
        return settings.overridden(
            self.select, self.ignore, self.extend_select, self.per_file_ignores
        )


@dataclass(frozen=True)
class Reporting:
    selection: Selection
    fail_on: Severity | None
    """None leaves it to the configuration."""
    output_format: str
    output_file: str | None
    statistics: bool
    exit_zero: bool
    baseline: Baseline | None
    new_baseline: Baseline | None

    @property
    def destinations(self) -> list[str]:
        baseline_file = self.new_baseline.path if self.new_baseline else None
        return list(filter(None, (self.output_file, baseline_file)))

    def prepare(self, inputs: Iterable[str] = ()) -> None:
        delivery.prepare(self.destinations, inputs)

    def deliver(
        self, report: Report, stream: TextIO, checked: Collection[str] | None = None
    ) -> bool:
        """Drop the known findings from the report, and write it. True if the run fails.

        `stream` is used if there is no output file. `checked` lists the files of a static pass.
        """
        if self.baseline:
            new = self.baseline.new_among(report.findings)
            report.summary["baselined"] = len(report.findings) - len(new)
            report.findings = new
        self._write(report, stream)
        if self.baseline and (known := report.summary["baselined"]):
            console.say(f"Left out {counted(known, 'finding')} known to {self.baseline.path}.")
        if self.new_baseline:
            is_written, outcome = delivery.write_baseline(report, self.new_baseline, checked)
            console.say(outcome)
            if is_written:
                return False
        return not self.exit_zero and any(map(self._fails, report.findings))

    def _write(self, report: Report, stream: TextIO) -> None:
        if self.statistics and self.output_format in TEXT_FORMATS:
            text = statistics.render(report)
        else:
            color = self.output_file is None and console.wants_color(stream)
            text = render(report, self.output_format, color=color, fails=self._fails)
        if self.output_file is None:
            console.write(stream, text)
        else:
            delivery.write_report(self.output_file, text)
        if self.output_format == "github":
            delivery.add_job_summary(report)
        if self.statistics and self.output_format not in TEXT_FORMATS:
            console.write(sys.stderr, statistics.render(report))

    def _fails(self, finding: Finding) -> bool:
        threshold = self.fail_on or settings_for(finding.path or os.curdir).fail_on
        return finding.severity.reaches(threshold)


def warn_of_entries(
    settings: Settings, seen: Collection[str] = (), *, has_environment: bool = True
) -> None:
    """Warns of the entries in the `functions` table that match nothing."""
    if settings.functions:
        from gradlint.unmatched import unmatched_entries

        for warning in unmatched_entries(settings, seen, has_environment=has_environment).values():
            console.say(f"warning: {harmless(warning)}")
