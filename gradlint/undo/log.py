"""The log of a run's changes to files, and the backups that go with it.

Every Python process of the run imports this at start-up, so it imports next to nothing.
"""

from __future__ import annotations

import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    # The kind of event, the path, and the fields that the kind calls for.
    Event = tuple[str, str, tuple[Any, ...]]

FIRST_SEEN = "first seen"
"""The fields are the path's mode, inode, size and time of change; none if it does not exist."""
CHANGED = "changed"
CLAIMED = "claimed"
"""Created on condition that it does not exist, as a lock is."""
NOT_BACKED_UP = "not backed up"
DOWNLOADED = "downloaded"
RENAMED = "renamed"
"""The one field is the new path."""
READ = "read"
UNFINISHED = "unfinished"
"""Open for writing in a process that gradlint is about to kill."""
TRAINING_BEGAN = "training began"

SQLITE_SUFFIXES = ("-journal", "-wal", "-shm")
"""SQLite keeps part of a database in files with these names."""
_POINTER = "undo"


class UndoLog:
    def __init__(self, store: str) -> None:
        self.store = store
        self._path = os.path.join(store, "log")
        self._start_mark = os.path.join(store, "started")
        self._read_up_to = 0

    @classmethod
    def of_run(cls, run_folder: str) -> UndoLog | None:
        """None if the run's changes are not to be undone, or the run is over."""
        try:
            with open(os.path.join(run_folder, _POINTER), "rb") as pointer:
                return cls(os.fsdecode(pointer.read()))
        except FileNotFoundError:
            return None

    def create(self, run_folder: str) -> None:
        for path in (self._path, self._start_mark):
            open(path, "xb").close()
        with open(os.path.join(run_folder, _POINTER), "wb") as pointer:
            pointer.write(os.fsencode(self.store))

    @property
    def started_ns(self) -> int:
        """When the run began, by the file system's clock."""
        return os.stat(self._start_mark).st_ctime_ns

    def backup_of(self, path: str) -> str:
        """The backups mirror the file system, so that a person can find one."""
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self.store, "files", drive.strip(":\\"), rest.lstrip(os.sep))

    def write(self, kind: str, path: str = "", fields: tuple[Any, ...] = ()) -> None:
        """One appending write, so that the events of several processes do not mix."""
        try:
            log = os.open(self._path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
        except FileNotFoundError:  # This process has outlived the run.
            return
        try:
            os.write(log, marshal.dumps((kind, path, fields)))
        finally:
            os.close(log)

    def new_events(self) -> Iterator[Event]:
        with open(self._path, "rb") as log:
            log.seek(self._read_up_to)
            while True:
                try:
                    event = marshal.load(log)
                except EOFError:
                    return
                self._read_up_to = log.tell()
                yield event
