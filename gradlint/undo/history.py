"""What the log says of each path that the run changed."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gradlint.undo import log as events
from gradlint.undo.log import UndoLog

if TYPE_CHECKING:
    from gradlint.undo.log import Event


class FileState(NamedTuple):
    mode: int
    inode: int
    size: int
    modified_ns: int


def state_of(path: str) -> FileState | None:
    try:
        file = os.lstat(path)
    except OSError:
        return None
    return FileState(file.st_mode, file.st_ino, file.st_size, file.st_mtime_ns)


@dataclass
class Change:
    path: str
    original: FileState | None
    """None if the run made it."""
    times: int = 0
    """How often the run opened it for writing, renamed it or removed it."""
    is_during_training: bool = False
    is_claimed: bool = False
    is_downloaded: bool = False
    is_renamed: bool = False
    is_read: bool = False
    is_unfinished: bool = False
    is_too_large: bool = False
    """The file was opened to be written into, and was too large to back up."""
    is_shared: bool = False
    """A process outside the run writes to it too."""


class History:
    def __init__(self, log: UndoLog) -> None:
        self._log = log
        self.changes: dict[str, Change] = {}
        self._is_training = False

    def catch_up(self) -> set[str]:
        """Reads the new events, and returns the paths that they change."""
        return {path for event in self._log.new_events() if (path := self._apply(event))}

    def _apply(self, event: Event) -> str | None:
        kind, path, fields = event
        if kind == events.TRAINING_BEGAN:
            self._is_training = True
        elif kind == events.FIRST_SEEN:
            self.changes.setdefault(path, Change(path, FileState(*fields) if fields else None))
        if (change := self.changes.get(path)) is None:
            return None
        if kind in (events.CHANGED, events.CLAIMED):
            change.times += 1
            change.is_during_training = self._is_training
            change.is_claimed, change.is_unfinished = kind == events.CLAIMED, False
            return path
        if kind == events.RENAMED and (target := self.changes.get(fields[0])):
            # Renaming a file that was there before, as in a rotation, makes nothing new.
            target.is_renamed = change.original is None
            target.is_downloaded = change.is_downloaded
        change.is_downloaded |= kind == events.DOWNLOADED
        change.is_too_large |= kind == events.NOT_BACKED_UP
        change.is_read |= kind == events.READ
        change.is_unfinished |= kind == events.UNFINISHED
        return None
