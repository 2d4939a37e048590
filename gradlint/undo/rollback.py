"""Puts back what a run changed, and removes what it made."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Mapping

import psutil

from gradlint.results.undone import Undone
from gradlint.undo.data import data_among
from gradlint.undo.history import Change, FileState, state_of
from gradlint.undo.log import SQLITE_SUFFIXES, UndoLog
from gradlint.undo.writers import open_for_writing


def roll_back(log: UndoLog, changes: Mapping[str, Change]) -> Undone:
    """The run's processes must have ended."""
    undone, data = Undone(), data_among(changes)
    changed = [c for path, c in sorted(changes.items()) if _differs(c) and path not in data]
    shared = _shared(changes) if changed else set()
    for change in reversed(changed):  # A folder comes after what it holds.
        if change.path not in shared and change.original is None:
            _remove(change.path, undone)
    for change in changed:
        if change.path in shared:
            undone.left[change.path] = "another process writes to it"
        elif change.original is not None and change.is_too_large:
            undone.left[change.path] = "it was too large to back up"
        elif change.original is not None:
            try:
                _restore(change.path, change.original, log.backup_of(change.path))
                undone.restored.append(change.path)
            except OSError as error:
                undone.left[change.path] = error.strerror or str(error)
    return undone


def _differs(change: Change) -> bool:
    state, original = state_of(change.path), change.original
    if state and original and stat.S_ISDIR(state.mode):
        return not stat.S_ISDIR(original.mode)
    return state != original


def _shared(changes: Mapping[str, Change]) -> set[str]:
    paths = {path for path, change in changes.items() if change.is_shared}
    paths |= {file.path for file in open_for_writing(psutil.process_iter())}
    # A database is put back whole or not at all.
    return paths | {path + suffix for path in paths for suffix in SQLITE_SUFFIXES}


def _remove(path: str, undone: Undone) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        with contextlib.suppress(OSError):  # It holds data, or what another process wrote.
            os.rmdir(path)
            undone.removed.insert(0, path)
        return
    try:
        os.remove(path)
        undone.removed.insert(0, path)
    except OSError as error:
        undone.left[path] = error.strerror or str(error)


def _restore(path: str, original: FileState, backup: str) -> None:
    state = state_of(path)
    if state is not None and stat.S_IFMT(state.mode) != stat.S_IFMT(original.mode):
        (os.rmdir if stat.S_ISDIR(state.mode) else os.remove)(path)
        state = None
    if stat.S_ISDIR(original.mode):
        os.mkdir(path, stat.S_IMODE(original.mode))
        return
    is_same_file = state is not None and state.inode == original.inode
    if not os.path.lexists(backup):  # The run only appended to it.
        if not (is_same_file and state and state.size >= original.size):
            raise OSError(0, "something that gradlint cannot see has replaced it")
    elif is_same_file and stat.S_ISREG(original.mode):
        with contextlib.suppress(shutil.SameFileError):
            shutil.copyfile(backup, path)  # In place, so that its other names and its owner stay.
        shutil.copymode(backup, path)
    else:
        if state is not None:
            os.remove(path)
        shutil.move(backup, path)
    if stat.S_ISREG(original.mode):
        if os.path.getsize(path) > original.size:  # The run appended to it first.
            os.truncate(path, original.size)
        with contextlib.suppress(PermissionError):  # Only its owner may set its time.
            os.utime(path, ns=(original.modified_ns, original.modified_ns))
