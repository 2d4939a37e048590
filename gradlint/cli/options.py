"""The options that several commands take."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from gradlint.cli.reporting import Reporting, Selection
from gradlint.config import Settings
from gradlint.core.findings import Severity
from gradlint.delivery import clash
from gradlint.output import FORMATS

if TYPE_CHECKING:
    from gradlint.config.baseline import Baseline

_FILE = click.Path(dir_okay=False, readable=False)

repro_option = click.option(
    "--repro",
    type=click.Path(file_okay=False, resolve_path=True),
    metavar="DIR",
    help="Write a pytest file, with its tensors, for each failing call.",
)
exclude_option = click.option(
    "--exclude",
    "--extend-exclude",
    multiple=True,
    callback=lambda ctx, param, values: tuple(filter(None, ",".join(values).split(","))),
    metavar="PATTERNS",
    help="Leave out these files and folders, as well as the configuration's.",
)


def reporting_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options, and hand them to the command as one keyword, `reporting`."""

    @click.option(
        "--select",
        multiple=True,
        metavar="RULES",
        help="Report only these rules: codes, prefixes or names, separated by commas.",
    )
    @click.option("--extend-select", multiple=True, metavar="RULES", help="Report these as well.")
    @click.option("--ignore", multiple=True, metavar="RULES", help="Do not report these rules.")
    @click.option(
        "--per-file-ignores",
        "--extend-per-file-ignores",
        multiple=True,
        metavar="PATTERN:RULES",
        help="Do not report these rules in these files, as in `tests/*:GL1,GL204`.",
    )
    @click.option(
        "--fail-on",
        type=click.Choice([severity.value for severity in Severity]),
        help="The lowest severity that gives exit status 1.  [default: warning]",
    )
    @click.option("--exit-zero", is_flag=True, help="Let no finding change the exit status.")
    @click.option("--baseline", type=_FILE, help="Leave out the findings that this file knows.")
    @click.option("--write-baseline", type=_FILE, help="Record the findings in this file.")
    @click.option(
        "--output-format",
        type=click.Choice(FORMATS),
        default="full",
        show_default=True,
        help="How to show the findings.",
    )
    @click.option("-o", "--output-file", type=_FILE, help="Write the report here.")
    @click.option("--statistics", is_flag=True, help="Show how many findings each rule has.")
    @functools.wraps(command)
    def with_reporting(*args: Any, **options: Any) -> None:
        take = options.pop
        select, fail_on = take("select"), take("fail_on")
        selection = Selection(
            select=_split(select) if select else None,
            ignore=_split(take("ignore")),
            extend_select=_split(take("extend_select")),
            per_file_ignores=_by_pattern(take("per_file_ignores")),
        )
        if selection.select == ():
            raise click.UsageError("--select needs at least one rule")
        # A bad selector is an error even if there turns out to be nothing to check.
        selection.over(Settings())
        baseline, new_baseline = _baselines(take("baseline"), take("write_baseline"))
        reporting = Reporting(
            selection=selection,
            fail_on=Severity(fail_on) if fail_on else None,
            output_format=take("output_format"),
            output_file=take("output_file"),
            statistics=take("statistics"),
            exit_zero=take("exit_zero"),
            baseline=baseline,
            new_baseline=new_baseline,
        )
        _refuse_clashes(reporting)
        command(*args, reporting=reporting, **options)

    return with_reporting


def _split(values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(" ".join(values).replace(",", " ").split())


def _by_pattern(values: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Read `a.py:GL1,GL2,b.py:GL3`: a rule without a pattern goes with the one before."""
    ignores: dict[str, tuple[str, ...]] = {}
    for value in values:
        pattern = ""
        for item in value.split(","):
            named, _, rule = map(str.strip, item.rpartition(":"))
            pattern = named or pattern
            if not (pattern and rule):
                raise click.UsageError(f"--per-file-ignores needs PATTERN:RULES, not {value!r}")
            ignores[pattern] = (*ignores.get(pattern, ()), rule)
    return ignores


def _baselines(read: str | None, write: str | None) -> tuple[Baseline | None, Baseline | None]:
    if read is None and write is None:
        return None, None
    if read is not None and write is not None:
        raise click.UsageError("--baseline and --write-baseline cannot be combined")
    if not (read or write):
        raise click.UsageError("the baseline needs a file name")
    from gradlint.config.baseline import Baseline

    return Baseline.read(read) if read else None, Baseline.to_update(write) if write else None


def _refuse_clashes(reporting: Reporting) -> None:
    baseline, output = reporting.baseline or reporting.new_baseline, reporting.output_file
    if output == "":
        raise click.UsageError("--output-file needs a file name")
    if baseline and output and clash(baseline.path, output):
        raise click.UsageError("--output-file would overwrite the baseline")
