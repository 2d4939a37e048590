"""Finds out who writes to the files that the run changed: the run, or an unrelated process too."""

from __future__ import annotations

import contextlib
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import psutil

from gradlint.undo.history import FileState, History, state_of
from gradlint.undo.log import SQLITE_SUFFIXES

_SECONDS_TO_OPEN = 0.3
"""A process logs a path just before it opens it. After this long, it has done so."""


def open_for_writing(processes: Iterable[psutil.Process]) -> Iterator[Any]:
    """psutil's records of their open files. Only Linux tells reading from writing."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            yield from (file for file in process.open_files() if getattr(file, "mode", "") != "r")


class WriterWatch:
    """A file is shared if it changes while no process of the run has it open."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._logged_at: dict[str, float] = {}
        self._closed: dict[str, FileState | None] = {}
        """The files that the run has done with, as it left them."""
        self.open_now: set[str] = set()

    def look(self, find_run: Callable[[], Iterable[psutil.Process]]) -> None:
        # The files are read before the log, so that the log explains every change of the run's.
        before = {path: state_of(path) for path in (*self._closed, *self._logged_at)}
        opened = list(open_for_writing(find_run())) if self._logged_at else []
        self.open_now = {file.path for file in opened}
        for path in self._history.catch_up():
            self._closed.pop(path, None)
            before.pop(path, None)
            if not path.endswith(SQLITE_SUFFIXES):  # SQLite opens these whenever it likes.
                self._logged_at[path] = time.monotonic()
        for path, state in before.items():
            if path in self._closed:
                self._history.changes[path].is_shared |= state not in (None, self._closed[path])
            elif path not in self.open_now:
                self._settle(path)
        for file in opened:
            self._compare_appended(file, before.get(file.path))

    def _settle(self, path: str) -> None:
        if time.monotonic() - self._logged_at[path] > _SECONDS_TO_OPEN:
            del self._logged_at[path]
            state, change = state_of(path), self._history.changes[path]
            is_file = state is not None and stat.S_ISREG(state.mode)
            # New files from before training are mostly data, too many to watch.
            if is_file and (change.original or change.is_during_training):
                self._closed[path] = state

    def _compare_appended(self, file: Any, state: FileState | None) -> None:
        """After each of its writes, the only appender to a file stands at the file's end."""
        change = self._history.changes.get(file.path)
        if change and state and change.times == 1 and getattr(file, "mode", "") == "a":
            change.is_shared |= 0 < file.position < state.size
