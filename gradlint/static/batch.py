"""Many files through the pass: filtered here, and checked on all cores when there are enough."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from gradlint.config import Settings, settings_for
from gradlint.static import filter
from gradlint.static.checker import Checker, FileResult

_FILES_PER_TASK = 8
_checker = Checker()


@dataclass(frozen=True)
class Job:
    select: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()

    def settings(self, path: str) -> Settings:
        return settings_for(path).overridden(self.select, self.ignore)

    def __call__(self, path: str) -> FileResult:
        return _checker.check(path, self.settings(path))


def check_all(files: Sequence[str], job: Job) -> dict[str, FileResult]:
    """The results of the files that could have any."""
    # Syntax trees are many small objects that all stay alive: scanning them often is wasted.
    gc.set_threshold(1_000_000, 50, 100)
    relevant = [path for path in files if _needs_check(path)]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores or 1, len(relevant) // (2 * _FILES_PER_TASK))
    if workers < 2:
        return {path: job(path) for path in relevant}
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    # Forked workers inherit the imports, which cost more than many a file.
    importlib.import_module("gradlint.static.follow.explore")
    gc.freeze()
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    with ProcessPoolExecutor(workers, context) as pool:
        return dict(zip(relevant, pool.map(job, relevant, chunksize=_FILES_PER_TASK), strict=True))


def _needs_check(path: str) -> bool:
    try:
        return filter.is_relevant(filter.read(path))
    except OSError:
        return True
