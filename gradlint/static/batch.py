"""Many files through the pass: filtered and checked on as many cores as save time."""

from __future__ import annotations

import contextlib
import enum
import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gradlint.catalog import STATIC_RULES, rule_modules
from gradlint.config import Settings, settings_for
from gradlint.static import filter
from gradlint.static.checker import Checker, FileResult

T = TypeVar("T")

CHECKED_PER_WORKER = 4
"""Files with Functions that repay the start of a worker."""
_FILTERED_PER_WORKER = 2000
_FORKS = sys.platform == "linux"
_SPAWN_COST = 8
"""How many times more a worker costs if it starts a new Python than if it is forked."""
_MAX_WORKERS = 61  # Windows can wait for no more.
_TASKS_PER_WORKER = 8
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
    needs = _map(_need, files, _workers(len(files) // _FILTERED_PER_WORKER))
    relevant = [path for path, need in zip(files, needs, strict=True) if need]
    workers = _workers(needs.count(_Need.FUNCTIONS) // CHECKED_PER_WORKER)
    if workers > 1 and _FORKS:
        # Forked workers inherit the imports, which cost more than many a file.
        for name in ("interpreter.explore", "derive.verdict", "fixes.rewriting"):
            importlib.import_module(f"gradlint.static.{name}")
        rule_modules(STATIC_RULES)
    return dict(zip(relevant, _map(job, relevant, workers), strict=True))


def _workers(wanted: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, wanted if _FORKS else wanted // _SPAWN_COST, _MAX_WORKERS)


def _map(function: Callable[[str], T], paths: Sequence[str], workers: int) -> list[T]:
    if workers > 1:
        import multiprocessing
        from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

        context = multiprocessing.get_context("fork" if _FORKS else None)
        # Neighbours import the same modules, so each task is a run of them.
        share = max(1, len(paths) // (_TASKS_PER_WORKER * workers))
        # Some containers allow no semaphores, or no more processes. This one can do the work.
        with (
            contextlib.suppress(OSError, NotImplementedError, BrokenExecutor),
            ProcessPoolExecutor(workers, context, _start_worker) as pool,
        ):
            return list(pool.map(function, paths, chunksize=share))
    return list(map(function, paths))


def _start_worker() -> None:
    gc.disable()
    # Ctrl-C ends a worker without a traceback; its parent says what happened.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class _Need(enum.IntEnum):
    NOTHING = 0
    A_LOOK = 1
    FUNCTIONS = 2


def _need(path: str) -> _Need:
    try:
        data = filter.read(path)
    except OSError:
        return _Need.A_LOOK
    if filter.may_define_functions(data):
        return _Need.FUNCTIONS
    return _Need.A_LOOK if filter.may_have_directives(data) else _Need.NOTHING
