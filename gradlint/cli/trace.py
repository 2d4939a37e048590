"""`gradlint trace`: the runtime pass over an unmodified program."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import click

from gradlint.catalog import all_rules
from gradlint.cli import Failure, console
from gradlint.cli.options import reporting_options, repro_option
from gradlint.cli.reporting import Reporting, warn_of_entries
from gradlint.config import settings_for
from gradlint.core.expectations import Expectation, parse_expectations
from gradlint.core.findings import display_path
from gradlint.core.options import DEFAULT_STEPS, TORCH_MISSING, TraceOptions, has_torch
from gradlint.output import CONSOLE_FORMATS
from gradlint.output.coverage import sentence
from gradlint.output.text import harmless
from gradlint.process.program import BadProgram, Program, program_of
from gradlint.results.exit_status import exit_status

if TYPE_CHECKING:
    from gradlint.process.notebook import RunnableNotebook


class _ProgramCommand(click.Command):
    """As for `python`, the options end at the script or at `-m MODULE`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [p for p in self.params if isinstance(p, click.Option) and not p.is_flag]
        takes_value = {name for option in options for name in option.opts}
        at = 0
        while at < len(args) and args[at].startswith("-") and args[at] != "--":
            if args[at].startswith("-m"):
                args = [*args[:at], "--", *args[at:]]
                break
            at += 2 if args[at] in takes_value else 1
        return super().parse_args(ctx, args)


_SELDOM_A_PROGRAMS = frozenset(
    "--output-format --fail-on --require-verified --expect-independent --expect-causal".split()
)
"""Options of gradlint's. Others, such as `--steps`, are as likely to be meant for the program."""


def _steps(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value not in (None, "all") and not (str(value).isdecimal() and int(str(value)) > 0):
        raise click.BadParameter(f"{value!r} is neither a positive number nor `all`")
    return value


def _expectations(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> tuple[Expectation, ...]:
    try:
        return parse_expectations(str(param.name).removeprefix("expect_"), values)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def _length(steps: str | None, *, watch: bool) -> dict[str, Any]:
    if steps is None and not watch:
        return {"steps": DEFAULT_STEPS, "updates": DEFAULT_STEPS}
    return {"steps": None if steps in (None, "all") else int(str(steps))}


@click.command(cls=_ProgramCommand, context_settings={"allow_interspersed_args": False})
@click.option(
    "--steps",
    callback=_steps,
    metavar="N|all",
    help="End the program after this many traced backward passes.  "
    "[default: once an optimiser has stepped three times]",
)
@click.option(
    "--watch",
    is_flag=True,
    help="Let the program finish; after its first updates, only check that gradients are finite.",
)
@click.option(
    "--start-step",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Let the backward passes before this one run untraced.",
)
@click.option(
    "--order",
    type=click.IntRange(1, 2),
    default=1,
    metavar="1|2",
    help="With 2, check the second derivative of every custom Function.",
)
@click.option(
    "--explore",
    is_flag=True,
    help="Also try each custom Function near its real call: other sizes, layouts and options.",
)
@click.option("--quick", is_flag=True, help="Check one call for each line and shape.")
@click.option(
    "--only",
    multiple=True,
    metavar="WHAT",
    help="Replay only `custom` Functions, a module path, or an op. May be repeated.",
)
@click.option(
    "--time-budget",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Stop replaying after this long; the remaining nodes count as skipped.",
)
@click.option(
    "--replay-timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=TraceOptions.replay_timeout,
    show_default=True,
    metavar="SECONDS",
    help="Give up on a replay that takes this much longer than it should.",
)
@repro_option
@click.option(
    "--require-verified",
    is_flag=True,
    help="Exit with 3 if a custom Function ran and was neither verified, failed nor declared.",
)
@click.option(
    "--expect-independent",
    multiple=True,
    callback=_expectations,
    metavar="[MODULE:]AXIS",
    help="Check that no index of the model's output along AXIS depends on another index of its "
    "input. May be repeated.",
)
@click.option(
    "--expect-causal",
    multiple=True,
    callback=_expectations,
    metavar="[MODULE:]AXIS",
    help="Check that no index of the model's output along AXIS depends on a later index of its "
    "input. May be repeated.",
)
@click.option(
    "-v",
    "--verbose",
    is_flag=True,
    help="Also list where a value leaves the graph and still reaches the loss, as a target does.",
)
@reporting_options
@click.argument(
    "words", nargs=-1, type=click.UNPROCESSED, metavar="(SCRIPT | -m MODULE | COMMAND) [ARG]..."
)
def trace(words: tuple[str, ...], reporting: Reporting, verbose: bool, **choices: Any) -> None:
    """Run a program, and check every node of its backward passes.

    SCRIPT may be a notebook. COMMAND is one that runs Python, such as torchrun or pytest.
    """
    try:
        program = program_of(words)
    except BadProgram as error:
        raise click.UsageError(str(error)) from error
    script, notebook = program.script, _notebook_of(program)
    if reporting.output_format not in CONSOLE_FORMATS and reporting.output_file is None:
        raise click.UsageError(
            f"--output-format {reporting.output_format} needs --output-file, "
            "because the program keeps its stdout"
        )
    root = os.path.abspath(script or os.curdir)
    # Checked here, so that a mistake is named before the program has run.
    settings = reporting.selection.over(settings_for(root))
    # Which modules the program imports is not known yet, so any source file may be an input.
    sources = [path for path in reporting.destinations if path.lower().endswith((".py", ".ipynb"))]
    reporting.prepare([*program.inputs(), *sources])
    if not has_torch():
        raise Failure(TORCH_MISSING)
    from gradlint.process.outcome import cut_lines, report_of, shortfall, summary_lines
    from gradlint.process.supervisor import supervise

    choices |= _length(choices["steps"], watch=choices["watch"])
    choices["expectations"] = choices.pop("expect_independent") + choices.pop("expect_causal")
    options = TraceOptions(settings.select, settings.ignore, root=root, **choices)
    try:
        outcome = supervise(program.command, options)
    except BadProgram as error:
        raise Failure(str(error)) from error
    if refusal := next((state.refusal for state in outcome.states if state.refusal), None):
        raise Failure(refusal)
    report = report_of(outcome)
    report.findings = [
        notebook.present(finding) if notebook else finding
        for finding in report.findings
        if not (finding.path and settings.ignores_in(finding.path, all_rules()[finding.code]))
    ]
    problem = shortfall(report, outcome, require_verified=options.require_verified)
    report.summary |= {"script": script and display_path(script), "incomplete": problem}
    report.summary["untraced_steps"] = min(options.start_step - 1, report.summary["steps"])
    if reporting.output_format == "github" and reporting.output_file is None:
        console.say("")  # An annotation must start its line, which a progress bar leaves open.
    fails = reporting.deliver(report, sys.stderr)
    warn_of_entries(settings, report.summary["custom_functions"])
    for flag in sorted(_SELDOM_A_PROGRAMS & {word.partition("=")[0] for word in words}):
        console.say(f"warning: `{flag}` went to the program; gradlint's options go before it")
    for line in cut_lines(report) if verbose else ():
        console.say(harmless(line))
    *details, totals = map(harmless, summary_lines(report))
    for line in details:
        console.say_wrapped(line)
    if outcome.undone:
        console.say(harmless(outcome.undone.sentence()))
    console.say(totals)
    if problem:
        console.say(harmless(sentence(problem)))
    sys.exit(exit_status(report.summary, fails=fails))


def _notebook_of(program: Program) -> RunnableNotebook | None:
    if program.notebook is None:
        return None
    from gradlint.process.notebook import RunnableNotebook

    try:
        return RunnableNotebook(program.notebook)
    except OSError as error:
        raise Failure(f"cannot run {program.notebook}: {error.strerror or error}") from error
