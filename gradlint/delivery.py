"""The files that a run writes: its report and its baseline."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from gradlint.config import CONFIG_FILES, ConfigError
from gradlint.output.text import counted, encodable
from gradlint.report import Report

if TYPE_CHECKING:
    from gradlint.config.baseline import Baseline


def prepare(destinations: Sequence[str], inputs: Iterable[str] = ()) -> None:
    """Find out before a long run, not after it, that its results have nowhere to go."""
    for name, path in itertools.product((*inputs, *CONFIG_FILES), destinations):
        if is_same_file(name, path):
            raise ConfigError(f"will not write {path}: that would overwrite the input {name}")
    for path in destinations:
        with _writing(path):
            folder = os.path.dirname(os.path.abspath(path))
            if not os.path.exists(folder):
                os.makedirs(folder)
            if not os.path.isdir(folder):
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            if os.path.isdir(path):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            if not os.access(path if os.path.exists(path) else folder, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def is_same_file(one: str, other: str) -> bool:
    """Also through links. A device, such as /dev/null, holds nothing that could be lost."""
    return os.path.isfile(other) and os.path.isfile(one) and os.path.samefile(one, other)


def clash(one: str, other: str) -> bool:
    """Whether writing to one would spoil the other, even if neither exists yet."""
    return os.path.realpath(one) == os.path.realpath(other) or is_same_file(one, other)


def write_report(path: str, text: str) -> None:
    with _writing(path), open(path, "w", encoding="utf-8") as file:
        file.write(encodable(text))


def add_job_summary(report: Report) -> None:
    """GitHub Actions names a file for each step's summary. Elsewhere nothing is written."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        from gradlint.output import job_summary

        with _writing(path), open(path, "a", encoding="utf-8") as file:
            file.write(job_summary.render(report))


def write_baseline(
    report: Report, baseline: Baseline, checked: Collection[str] | None
) -> tuple[bool, str]:
    """Whether it was written, and a sentence that says so."""
    if report.summary.get("incomplete"):
        return False, f"Did not write {baseline.path}, because the run was incomplete."
    baseline.record(report.findings, checked)
    with _writing(baseline.path):
        baseline.save()
    return True, f"Wrote {counted(len(report.findings), 'finding')} to {baseline.path}."


@contextlib.contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
