"""`gradlint check`."""

from __future__ import annotations

import gc
import os
import sys

import click

from gradlint.cli.reporting import Reporting, reporting_options
from gradlint.config import Settings, settings_for
from gradlint.findings import in_source_order
from gradlint.output.text import counted, tally
from gradlint.report import Report
from gradlint.static.checker import Checker
from gradlint.static.files import python_files


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(readable=False), metavar="[PATH]...")
@reporting_options
def check(paths: tuple[str, ...], reporting: Reporting) -> None:
    """Check the autograd Functions in files and folders, without running them."""
    # A bad selector is an error even if there turns out to be no file to check.
    Settings().overridden(reporting.select, reporting.ignore)
    # Syntax trees are many small objects that all stay alive: scanning them often is wasted.
    gc.set_threshold(200_000, 50, 100)
    files, checker = python_files(paths or [os.curdir]), Checker()
    results = [
        checker.check(path, settings_for(path).overridden(reporting.select, reporting.ignore))
        for path in files
    ]
    findings = in_source_order(finding for result in results for finding in result.findings)
    functions = sum(result.functions for result in results)
    report = Report(findings, {"files": len(files), "functions": functions})
    failed = reporting.deliver(report, sys.stdout)
    if files:
        checked = f"{counted(functions, 'Function')} in {counted(len(files), 'file')}"
        click.echo(f"Checked {checked}: {tally(findings)}.", err=True)
    else:
        click.echo("warning: no Python files found under the given paths", err=True)
    sys.exit(1 if failed else 0)
