"""Many files through the pass: filtered here, and checked on all cores when there are enough."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradlint.catalog import STATIC_RULES, rule_modules
from gradlint.config import Settings, settings_for
from gradlint.static import filter
from gradlint.static.checker import Checker, FileResult

PARALLEL_FROM = 400
"""Files with Functions. Workers repeat each other's reading of imported modules, which costs a
fifth more CPU time, so they are used only where that saves many seconds of waiting."""
_FILES_PER_TASK = 16
_FILES_PER_SWEEP = 400


class _Worker:
    """Syntax trees are millions of small objects, and looking for garbage among them costs a
    third of the run. So that is done only now and then, when all of them can go."""

    def __init__(self) -> None:
        self._checker, self._checked = Checker(), 0

    def check(self, path: str, settings: Settings) -> FileResult:
        self._checked += 1
        if self._checked % _FILES_PER_SWEEP == 0:
            self._checker = Checker()
            gc.collect()
        return self._checker.check(path, settings)


_worker = _Worker()


@dataclass(frozen=True)
class Job:
    override: Callable[[Settings], Settings]
    """Applies the command line to a file's own settings."""

    def settings(self, path: str) -> Settings:
        return self.override(settings_for(path))

    def __call__(self, path: str) -> FileResult:
        return _worker.check(path, self.settings(path))


def check_all(files: Sequence[str], job: Job) -> dict[str, FileResult]:
    """The results of the files that could have any."""
    gc.disable()
    try:
        return _check_relevant(files, job)
    finally:
        gc.freeze()  # Or the search would be made at exit.
        gc.enable()


def _check_relevant(files: Sequence[str], job: Job) -> dict[str, FileResult]:
    relevant = [path for path in files if _needs_check(path)]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores or 1, len(relevant) // _FILES_PER_TASK)
    if workers < 2 or len(relevant) < PARALLEL_FROM:
        return {path: job(path) for path in relevant}
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    # Forked workers inherit the imports, which cost more than many a file.
    for name in ("follow.explore", "derive.verdict", "source.discover", "fixes.rewriting"):
        importlib.import_module(f"gradlint.static.{name}")
    rule_modules(STATIC_RULES)
    gc.freeze()
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    # Neighbours import the same modules, so each task is a long run of them.
    share = max(_FILES_PER_TASK, len(relevant) // (3 * workers))
    with ProcessPoolExecutor(workers, context) as pool:
        return dict(zip(relevant, pool.map(job, relevant, chunksize=share), strict=True))


def _needs_check(path: str) -> bool:
    try:
        return filter.is_relevant(filter.read(path))
    except OSError:
        return True
