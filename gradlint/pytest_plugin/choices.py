"""The plugin's flags, checked before any test runs."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any

import pytest

from gradlint import delivery
from gradlint.config import ConfigError, Settings, settings_for
from gradlint.config.baseline import Baseline
from gradlint.core.findings import Severity
from gradlint.core.options import TORCH_MISSING, TraceOptions, has_torch
from gradlint.output import FORMATS
from gradlint.pytest_plugin.constants import DEFAULT_MAX_CALLS

_DEFAULT_WORK = 20_000
"""The torch calls, in one Function's replays, after which no more are begun."""
_FORMAT_OF_SUFFIX = {".json": "json", ".sarif": "sarif", ".xml": "junit", ".html": "html"}


@dataclass(frozen=True)
class Choices:
    options: TraceOptions
    fail_on: Severity | None
    strict: bool
    require_verified: bool
    max_calls: int | None
    most_work: float
    baseline: Baseline | None
    new_baseline: Baseline | None
    output_format: str
    output_file: str | None

    @property
    def writes_files(self) -> bool:
        return bool(self.output_file or self.new_baseline or self.output_format == "github")

    def threshold(self, path: str) -> Severity:
        return self.fail_on or settings_for(path).fail_on


def choices_of(config: pytest.Config) -> Choices:
    if not has_torch():
        raise pytest.UsageError(f"--gradlint: {TORCH_MISSING}")
    try:
        settings_for(str(config.rootpath))
        choices = _read(config.option)
        if not hasattr(config, "workerinput"):
            _prepare_files(choices, config)
    except ConfigError as error:
        message = str(error).replace("`--write-baseline`", "`--gradlint-write-baseline`")
        raise pytest.UsageError(f"--gradlint: {message}") from error
    return choices


def _read(flags: Any) -> Choices:
    ignore = _split(flags.gradlint_ignore)
    Settings().overridden(None, ignore)
    if flags.gradlint_time_budget is not None and not flags.gradlint_time_budget > 0:
        raise ConfigError("--gradlint-time-budget must be a positive number of seconds")
    asked = flags.gradlint_max_calls
    most = str(DEFAULT_MAX_CALLS) if asked is None else asked
    if most != "all" and not (most.isdecimal() and int(most) > 0):
        raise ConfigError(f"--gradlint-max-calls must be a positive number or `all`, not {most!r}")
    read, write = _path(flags, "baseline"), _path(flags, "write_baseline")
    if read and write:
        raise ConfigError("--gradlint-baseline and --gradlint-write-baseline cannot be combined")
    output = _path(flags, "output_file")
    options = TraceOptions(
        ignore=ignore,
        quick=flags.gradlint_quick,
        only=_split(flags.gradlint_only),
        only_narrows_recording=True,
        explore=flags.gradlint_explore,
        time_budget=flags.gradlint_time_budget,
        budget_ends_recording=flags.gradlint_time_budget is not None,
        repro=_path(flags, "repro"),
    )
    return Choices(
        options=options,
        fail_on=Severity(flags.gradlint_fail_on) if flags.gradlint_fail_on else None,
        strict=flags.gradlint_strict,
        require_verified=flags.gradlint_require_verified,
        max_calls=None if most == "all" else int(most),
        most_work=_DEFAULT_WORK if asked is None else math.inf,
        baseline=Baseline.read(read) if read else None,
        new_baseline=Baseline.to_update(write) if write else None,
        output_format=_format(flags.gradlint_output_format, output),
        output_file=output,
    )


def _split(values: list[str]) -> tuple[str, ...]:
    return tuple(",".join(values).replace(",", " ").split())


def _path(flags: Any, name: str) -> str | None:
    """Absolute, since tests change the working directory."""
    if (path := getattr(flags, f"gradlint_{name}")) == "":
        raise ConfigError(f"--gradlint-{name.replace('_', '-')} needs a name")
    return None if path is None else os.path.abspath(path)


def _format(asked: str | None, output: str | None) -> str:
    if asked is None:
        return _FORMAT_OF_SUFFIX.get(os.path.splitext(output or "")[1], "full")
    if asked not in FORMATS:
        raise ConfigError(f"unknown output format {asked!r}; choose from {', '.join(FORMATS)}")
    if output is None and asked != "github":
        raise ConfigError(f"--gradlint-output-format {asked} needs --gradlint-output-file")
    return asked


def _prepare_files(choices: Choices, config: pytest.Config) -> None:
    baseline, output = choices.baseline or choices.new_baseline, choices.output_file
    if baseline and output and delivery.clash(baseline.path, output):
        raise ConfigError("--gradlint-output-file would overwrite the baseline")
    if (repro := choices.options.repro) and os.path.isfile(repro):
        raise ConfigError(f"--gradlint-repro needs a folder, and {repro} is a file")
    written = choices.new_baseline.path if choices.new_baseline else None
    paths = [path for path in (output, written) if path]
    # Any source file may be a test, as when the flag's own argument was forgotten.
    sources = [path for path in paths if path.lower().endswith((".py", ".ipynb"))]
    delivery.prepare(paths, [*sources, *([str(config.inipath)] if config.inipath else [])])
