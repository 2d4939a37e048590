"""Keeps a file's content before the run changes it."""

from __future__ import annotations

import _thread
import contextlib
import os

from gradlint.undo.log import UndoLog


def keep_copy(log: UndoLog, path: str) -> None:
    """Before a write into the file. The first backup of a path is the one that counts."""
    backup = log.backup_of(path)
    if not os.path.lexists(backup):
        draft = _copy(log, path)
        os.makedirs(os.path.dirname(backup), exist_ok=True)
        if os.path.lexists(backup):  # Another process was faster, and may be writing already.
            os.remove(draft)
        else:
            os.replace(draft, backup)


def keep_link(log: UndoLog, path: str) -> None:
    """Before the file loses its name. A hard link keeps it at no cost, on one file system."""
    backup = log.backup_of(path)
    if os.path.lexists(backup):
        return
    os.makedirs(os.path.dirname(backup), exist_ok=True)
    try:
        os.link(path, backup, follow_symlinks=False)
    except (OSError, NotImplementedError):
        keep_copy(log, path)


def separate_links(log: UndoLog, file: os.stat_result) -> None:
    """Before a write into a file that was renamed: its backup may be a link to that same file."""
    for folder, _, names in os.walk(log.backup_of(os.sep)):
        for backup in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.lstat(backup), file):
                    os.replace(_copy(log, backup), backup)


def _copy(log: UndoLog, path: str) -> str:
    import shutil

    draft = os.path.join(log.store, f"draft-{os.getpid()}-{_thread.get_ident()}")
    return shutil.copy2(path, draft, follow_symlinks=False)
