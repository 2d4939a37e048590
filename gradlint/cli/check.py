"""`gradlint check`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from gradlint.cli import Failure, console
from gradlint.cli.options import exclude_option, reporting_options
from gradlint.cli.reporting import Reporting, warn_of_entries
from gradlint.config import settings_for
from gradlint.core.findings import Finding, display_path, in_source_order
from gradlint.output.text import counted, harmless, tally
from gradlint.report import Report
from gradlint.results.exit_status import exit_status
from gradlint.static import filter
from gradlint.static.batch import Job, check_all
from gradlint.static.checker import Checker, FileResult
from gradlint.static.files import Discovery

if TYPE_CHECKING:
    from gradlint.static.repair import Repair


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(readable=False), metavar="[PATH]...")
@click.option("--fix", is_flag=True, help="Apply the safe fixes.")
@click.option("--diff", is_flag=True, help="Show what --fix would change, and change nothing.")
@click.option("--unsafe-fixes", is_flag=True, help="Include fixes that can change a gradient.")
@click.option(
    "-v",
    "--verbose",
    is_flag=True,
    help="Say which gradients were derived, and what stopped the rest.",
)
@exclude_option
@click.option("--force-exclude", is_flag=True, help="Apply excludes to named files too.")
@click.option(
    "--respect-gitignore/--no-respect-gitignore",
    default=True,
    help="Leave out what git ignores.  [default: on]",
)
@click.option(
    "--stdin-filename",
    default="stdin.py",
    metavar="PATH",
    help="Where the source that `-` reads from stdin belongs.",
)
@reporting_options
def check(
    paths: tuple[str, ...],
    fix: bool,
    diff: bool,
    unsafe_fixes: bool,
    verbose: bool,
    exclude: tuple[str, ...],
    force_exclude: bool,
    respect_gitignore: bool,
    stdin_filename: str,
    reporting: Reporting,
) -> None:
    """Check the autograd Functions in files and folders, without running them."""
    if diff and reporting.new_baseline:
        raise Failure("`--diff` changes nothing, so it cannot be combined with `--write-baseline`")
    job = Job(reporting.selection.over)
    if "-" in paths:
        if fix or diff or len(paths) > 1:
            raise Failure("`-` cannot be combined with other paths, `--fix` or `--diff`")
        reporting.prepare([stdin_filename])
        name, data = os.path.abspath(stdin_filename), sys.stdin.buffer.read()
        files, results = [name], {name: Checker().check(name, job.settings(name), data)}
    else:
        files = Discovery(exclude, force_exclude, respect_gitignore).files(paths or [os.curdir])
        reporting.prepare(files)
        # A bad configuration is an error, even if no file that it governs holds a Function.
        governing = map(settings_for, {os.path.dirname(path) for path in files})
        for settings in {each.root: each for each in governing}.values():
            warn_of_entries(settings, has_environment=False)
        results = check_all(files, job)
    repairs = _repairs(results, job, unsafe_fixes) if fix or diff else []
    if diff:
        click.echo("".join(repair.diff() for repair in repairs), nl=False)
        console.say(f"Would fix {counted(sum(r.count for r in repairs), 'finding')}.")
        sys.exit(1 if repairs and not reporting.exit_zero else 0)
    for repair in repairs:
        _save(repair)
        results[repair.path] = repair.result
    findings = in_source_order(f for result in results.values() for f in result.findings)
    functions = sum(result.functions for result in results.values())
    report = Report(findings, {"files": len(files), "functions": functions})
    if errors := [error for result in results.values() for error in result.internal_errors]:
        report.summary["internal_errors"] = errors
    failed = reporting.deliver(report, sys.stdout, files)
    if verbose:
        _say_coverage(results)
    if files:
        checked = f"{counted(functions, 'Function')} in {counted(len(files), 'file')}"
        fixed = f" Fixed {counted(sum(r.count for r in repairs), 'finding')}." if repairs else ""
        found = tally(report.findings)
        if known := report.summary.get("baselined"):
            found = found if report.findings else "nothing new"
            found += f", but the baseline hid {counted(known, 'finding')}"
        fixable = "" if "-" in paths else _fixable(report.findings)
        console.say(f"Checked {checked}: {found}.{fixed}{fixable}")
    else:
        console.say("warning: no Python files found under the given paths")
    for error in errors:
        console.say(harmless(f"Error: a fault in gradlint kept it from checking {error}"))
    sys.exit(exit_status(report.summary, fails=failed))


def _say_coverage(results: dict[str, FileResult]) -> None:
    listed = [(path, each) for path, result in results.items() for each in result.coverage]
    for path, coverage in listed:
        console.say(harmless(f"{display_path(path)}: {coverage}"))
    whole = sum(coverage.is_complete for _, coverage in listed)
    partly = sum(bool(coverage.derived) for _, coverage in listed) - whole
    rest = len(listed) - whole - partly
    console.say(
        f"Derived {counted(whole, 'Function')} in full, {partly} in part, {rest} not at all."
    )


def _repairs(results: dict[str, FileResult], job: Job, unsafe: bool) -> list[Repair]:
    from gradlint.static.repair import repair

    fixable = [path for path, result in results.items() if any(f.fix for f in result.findings)]
    repairs = [
        repair(path, filter.read(path), job.settings(path), unsafe=unsafe) for path in fixable
    ]
    return [each for each in repairs if each.count]


def _save(repair: Repair) -> None:
    try:
        repair.save()
    except OSError as error:
        raise Failure(f"cannot fix {display_path(repair.path)}: {error.strerror}") from error


def _fixable(findings: Sequence[Finding]) -> str:
    fixes = [finding.fix for finding in findings if finding.fix]
    safe = sum(fix.is_safe for fix in fixes)
    if 0 < safe < len(fixes):
        return f" {safe} fixable with `--fix`, {len(fixes) - safe} more with `--unsafe-fixes`."
    flags = "--fix" if safe else "--fix --unsafe-fixes"
    return f" {len(fixes)} fixable with `{flags}`." if fixes else ""
