"""`gradlint test`: imports Functions, finds inputs for them, and checks them."""

from __future__ import annotations

import math
import os
import sys
from typing import Any

import click

from gradlint.catalog import all_rules
from gradlint.cli import Failure, console
from gradlint.cli.options import exclude_option, reporting_options, repro_option
from gradlint.cli.reporting import Reporting, warn_of_entries
from gradlint.config import CONFIG_FILES, settings_for
from gradlint.core.findings import Finding
from gradlint.core.options import TORCH_MISSING, TraceOptions, has_torch
from gradlint.discover.harvesting import CALLS_FOLDER
from gradlint.discover.outcome import report_of, shortfall
from gradlint.discover.schedule import CannotStart, Plan, run_all
from gradlint.discover.survey import survey
from gradlint.discover.targets import BadTarget, configured_at, resolve
from gradlint.output import CONSOLE_FORMATS, verdicts
from gradlint.output.coverage import sentence
from gradlint.output.text import harmless
from gradlint.report import Report
from gradlint.results.exit_status import exit_status
from gradlint.results.undone import Undone

_INTERPRETED = "Triton kernels run in Triton's interpreter (TRITON_INTERPRET=1), not on a GPU."


class _Positive(click.FloatRange):
    def __init__(self) -> None:
        super().__init__(min=0, min_open=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


@click.command()
@click.argument("targets", nargs=-1, required=True, metavar="TARGET...")
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    metavar="N",
    help="Seed the inputs with this.  [default: 0]",
)
@click.option(
    "--calls-from",
    multiple=True,
    type=click.Path(exists=True),
    metavar="PATH",
    help="Run these tests or this script first, and keep the calls that it makes as inputs, for "
    "later runs too. May be repeated.",
)
@click.option(
    "--timeout",
    type=_Positive(),
    default=20,
    metavar="SECONDS",
    help="The processor time for each Function, imports aside.  [default: 20]",
)
@click.option(
    "--import-timeout",
    type=_Positive(),
    default=60,
    metavar="SECONDS",
    help="The time for each import.  [default: 60]",
)
@click.option(
    "--max-memory",
    type=_Positive(),
    metavar="GIB",
    help="The memory for each Function or import.  [default: a share of half of what is free]",
)
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(min=1),
    metavar="N",
    help="Test this many Functions at a time.  [default: one for each core]",
)
@click.option("--device", metavar="DEVICE", help="Such as cpu or cuda:1.  [default: a GPU, if any]")
@click.option(
    "--order",
    type=click.IntRange(1, 2),
    default=1,
    metavar="1|2",
    help="With 2, check second derivatives too.",
)
@repro_option
@click.option(
    "--require-verified",
    is_flag=True,
    help="Exit with 3 if a Function was neither verified, failed nor declared.",
)
@exclude_option
@reporting_options
def test(
    targets: tuple[str, ...],
    exclude: tuple[str, ...],
    order: int,
    repro: str | None,
    require_verified: bool,
    reporting: Reporting,
    **choices: Any,
) -> None:
    """Import custom Functions and ops, find inputs for them, and check them.

    A TARGET is a file, a folder, a module or package name, or `module:Name`. This runs the
    targets' code, with your permissions.
    """

    calls_folder = os.path.join(settings_for(os.curdir).root or os.getcwd(), CALLS_FOLDER)

    def warn(problem: str) -> None:
        console.say(f"warning: {harmless(problem)}")

    def options_for(path: str) -> TraceOptions:
        root = configured_at(path)
        settings = reporting.selection.over(settings_for(root))
        return TraceOptions(
            settings.select,
            settings.ignore,
            order=order,
            repro=repro,
            require_verified=require_verified,
            root=root,
            explore=True,
            stored_calls=calls_folder,
            may_crash=True,
            spares_packages=False,
        )

    def is_ignored(finding: Finding) -> bool:
        settings = reporting.selection.over(settings_for(configured_at(finding.path or os.curdir)))
        return bool(finding.path and settings.ignores_in(finding.path, all_rules()[finding.code]))

    if reporting.output_format not in CONSOLE_FORMATS and reporting.output_file is None:
        raise click.UsageError(f"--output-format {reporting.output_format} needs --output-file")
    try:
        resolved = [resolve(text, exclude) for text in targets]
        surveys = survey(resolved)
        for each in surveys:
            options_for(each.source.path)  # A bad configuration is named before anything has run.
        reporting.prepare(path for path in reporting.destinations if path.endswith(".py"))
        if not has_torch():
            raise Failure(TORCH_MISSING.replace("`trace`", "`test`"))
        outcome = run_all(
            surveys, Plan(options_for, calls_folder=calls_folder, warn=warn, **choices)
        )
    except (BadTarget, CannotStart) as error:
        raise Failure(harmless(str(error))) from error
    report = report_of(outcome)
    report.findings = [finding for finding in report.findings if not is_ignored(finding)]
    problem = shortfall(report, outcome, require_verified=require_verified)
    report.summary |= {"targets": list(targets), "seed": choices["seed"], "incomplete": problem}
    fails = reporting.deliver(report, sys.stderr)
    seen = {name for case in outcome.cases for name in (case.listed.name, case.listed.definition)}
    governing = [settings_for(configured_at(each.source.path)) for each in surveys]
    for settings in {each.root: each for each in (settings_for(os.curdir), *governing)}.values():
        warn_of_entries(settings, seen)
    _sum_up(report, outcome.undone)
    sys.exit(exit_status(report.summary, fails=fails))


def _sum_up(report: Report, undone: Undone) -> None:
    summary, root = report.summary, settings_for(os.curdir).root
    has_own_file = bool(root) and os.path.isfile(os.path.join(root, CONFIG_FILES[0]))
    blocks = [
        list(verdicts.table(summary["tested"], console.wants_color(sys.stderr))),
        list(verdicts.advice(summary["tested"], CONFIG_FILES[0 if has_own_file else 1])),
    ]
    for block in filter(None, blocks if summary["tested"] else ()):
        console.say("\n".join([*block, ""]))
    if summary["triton_interpreter"]:
        console.say(_INTERPRETED)
    if undone:
        console.say(harmless(undone.sentence()))
    console.say(harmless(verdicts.totals(report)))
    if summary["incomplete"]:
        console.say(harmless(sentence(summary["incomplete"])))
