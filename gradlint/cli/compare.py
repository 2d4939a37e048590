"""`gradlint compare`: run two programs, and find where their gradients part."""

from __future__ import annotations

import linecache
import os
import shlex
import sys
import tempfile
from pathlib import Path

import click

from gradlint.catalog import all_rules
from gradlint.cli import Failure, console
from gradlint.cli.options import reporting_options
from gradlint.cli.reporting import Reporting
from gradlint.compare.revision import BadRevision, Checkout, check_out
from gradlint.config import Settings, settings_for
from gradlint.config.intent import Comments
from gradlint.core.findings import Finding, display_path
from gradlint.core.options import DEFAULT_STEPS, TORCH_MISSING, has_torch
from gradlint.output import CONSOLE_FORMATS
from gradlint.output.coverage import sentence
from gradlint.output.text import harmless
from gradlint.process.program import BadProgram, Program, program_of
from gradlint.results.exit_status import exit_status
from gradlint.results.undone import Undone


class _CommandLines(click.Command):
    """A command line may begin with a dash, as in "-m torch.distributed.run train.py"."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [f" {a}" if a.startswith("-m") else a for a in args])


@click.command(cls=_CommandLines)
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    default=DEFAULT_STEPS,
    show_default=True,
    metavar="N",
    help="Compare this many optimiser steps, or backward passes if there is no optimiser.",
)
@click.option("--since", metavar="REV", help="The reference is the candidate at this git revision.")
@reporting_options
@click.argument("commands", nargs=-1, metavar="[REFERENCE] CANDIDATE")
def compare(commands: tuple[str, ...], steps: int, since: str | None, reporting: Reporting) -> None:
    """Run two programs, and find where their gradients part.

    REFERENCE and CANDIDATE are each one quoted command line, such as "train.py --accumulate 4".
    """
    if len(commands) != (2 if since is None else 1):
        raise click.UsageError(
            "give two command lines, or one with --since; put each in quotes with its arguments"
        )
    if reporting.output_format not in CONSOLE_FORMATS and reporting.output_file is None:
        raise click.UsageError(
            f"--output-format {reporting.output_format} needs --output-file, "
            "because the programs keep their stdout"
        )
    candidate = _program("candidate", commands[-1])
    settings = reporting.selection.over(
        settings_for(os.path.abspath(candidate.script or os.curdir))
    )
    with tempfile.TemporaryDirectory(prefix="gradlint-", ignore_cleanup_errors=True) as folder:
        try:
            checkout = None if since is None else check_out(since, Path(folder))
        except BadRevision as error:
            raise Failure(str(error)) from error
        reference = _program(
            f"reference at {since}" if checkout else "reference", commands[0], checkout
        )
        sources = [p for p in reporting.destinations if p.lower().endswith((".py", ".ipynb"))]
        reporting.prepare([*reference.inputs(), *candidate.inputs(), *sources])
        if not has_torch():
            raise Failure(TORCH_MISSING)
        from gradlint.compare.procedure import Procedure
        from gradlint.compare.report import report_of, summary_lines
        from gradlint.compare.runs import ObserverFailed, Runner

        undone = Undone()
        runners = (
            Runner("reference", reference, Path(folder), undone, checkout),
            Runner("candidate", candidate, Path(folder), undone),
        )
        try:
            outcome = Procedure(*runners, steps, console.say).run()
        except (BadProgram, ObserverFailed) as error:
            raise Failure(str(error)) from error
        report = report_of(outcome, *runners)
    report.findings = [each for each in report.findings if not _is_silenced(each, settings)]
    report.summary |= {
        "reference": commands[0].strip(),
        "candidate": commands[-1].strip(),
        "since": since,
        "script": candidate.script and display_path(candidate.script),
    }
    if reporting.output_format == "github" and reporting.output_file is None:
        console.say("")  # An annotation must start its line, which a progress bar leaves open.
    fails = reporting.deliver(report, sys.stderr)
    if undone:
        console.say(harmless(undone.sentence()))
    for line in summary_lines(report):
        console.say_wrapped(harmless(line))
    if problem := report.summary["incomplete"]:
        console.say(harmless(sentence(problem)))
    sys.exit(exit_status(report.summary, fails=fails))


def _program(role: str, command: str, checkout: Checkout | None = None) -> Program:
    here = os.getcwd()
    try:
        # On Windows a backslash is a part of a path, and escapes nothing.
        words = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
        if checkout:
            os.chdir(checkout.directory)
        return program_of([checkout.counterpart(word) for word in words] if checkout else words)
    except ValueError as error:
        raise click.UsageError(f"the {role}: {error}") from error
    finally:
        os.chdir(here)


def _is_silenced(finding: Finding, settings: Settings) -> bool:
    where = finding.location
    if not settings.enables(all_rules()[finding.code], where.path if where else None):
        return True
    source = "".join(linecache.getlines(where.path)) if where else ""
    return where is not None and Comments(source).ignores(finding.code, where.line)
