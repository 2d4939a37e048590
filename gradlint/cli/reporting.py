"""The options that both passes take, and the delivery of a report."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TextIO

import click

from gradlint.cli import Failure
from gradlint.config import settings_for
from gradlint.findings import Finding, Severity
from gradlint.output import FORMATS, render
from gradlint.report import Report


@dataclass(frozen=True)
class Reporting:
    select: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()
    fail_on: Severity | None = None
    """None leaves it to the configuration."""
    output_format: str = "full"
    output_file: str | None = None

    def deliver(self, report: Report, stream: TextIO) -> bool:
        """Write the report to the output file, or else to `stream`. True if a finding fails."""
        if self.output_file is None:
            color = stream.isatty() and not os.environ.get("NO_COLOR")
            text = render(report, self.output_format, color=color)
            encoding = stream.encoding or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        else:
            try:
                os.makedirs(os.path.dirname(os.path.abspath(self.output_file)), exist_ok=True)
                with open(self.output_file, "w", encoding="utf-8") as file:
                    file.write(render(report, self.output_format))
            except OSError as error:
                raise Failure(f"cannot write {self.output_file}: {error.strerror}") from error
        return any(map(self._fails, report.findings))

    def _fails(self, finding: Finding) -> bool:
        threshold = self.fail_on or settings_for(finding.path or os.curdir).fail_on
        return finding.severity.reaches(threshold)


def reporting_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options, and hand them to the command as one keyword, `reporting`."""

    @click.option(
        "--select",
        multiple=True,
        metavar="RULES",
        help="Report only these rules: codes, prefixes or names, separated by commas.",
    )
    @click.option("--ignore", multiple=True, metavar="RULES", help="Do not report these rules.")
    @click.option(
        "--fail-on",
        type=click.Choice([severity.value for severity in Severity]),
        help="The lowest severity that gives exit status 1.  [default: warning]",
    )
    @click.option(
        "--output-format",
        type=click.Choice(FORMATS),
        default="full",
        show_default=True,
        help="How to show the findings.",
    )
    @click.option(
        "-o", "--output-file", type=click.Path(dir_okay=False), help="Write the report here."
    )
    @functools.wraps(command)
    def with_reporting(*args: Any, **options: Any) -> None:
        select, fail_on = options.pop("select"), options.pop("fail_on")
        reporting = Reporting(
            select=_split(select) if select else None,
            ignore=_split(options.pop("ignore")),
            fail_on=Severity(fail_on) if fail_on else None,
            output_format=options.pop("output_format"),
            output_file=options.pop("output_file"),
        )
        if reporting.select == ():
            raise click.UsageError("--select needs at least one rule")
        command(*args, reporting=reporting, **options)

    return with_reporting


def _split(values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(" ".join(values).replace(",", " ").split())
