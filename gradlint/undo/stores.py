"""The folders that hold runs' logs and backups, and the recovery of those that were abandoned."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from gradlint.core.processes import is_alive
from gradlint.results.undone import Undone
from gradlint.undo.history import History, state_of
from gradlint.undo.log import UndoLog
from gradlint.undo.rollback import roll_back

_OWNERS = "owners"
"""Lists the processes that will undo the run. Its time of change is their last sign of life."""
_SECONDS_BETWEEN_SIGNS = 2.0


def new_store() -> UndoLog:
    """Not among the temporary files if that can be helped, as they may not survive a restart."""
    try:
        _home().mkdir(parents=True, exist_ok=True)
        store = tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M%S-"), dir=_home())
    except OSError:
        store = tempfile.mkdtemp(prefix="gradlint-backups-")
    return UndoLog(store)


def add_owner(log: UndoLog) -> None:
    with Path(log.store, _OWNERS).open("a") as owners:
        print(os.getpid(), file=owners)


def show_life(log: UndoLog) -> None:
    Path(log.store, _OWNERS).touch()


def discard(log: UndoLog) -> None:
    shutil.rmtree(log.store, ignore_errors=True)


def undo_and_discard(log: UndoLog, history: History) -> Undone:
    """The backups of files that could not be put back stay."""
    history.catch_up()
    undone = roll_back(log, history.changes)
    if any(os.path.lexists(log.backup_of(path)) for path in undone.left):
        undone.backups = log.backup_of(os.sep)
        Path(log.store, _OWNERS).unlink(missing_ok=True)
    else:
        discard(log)
    return undone


def recover_abandoned() -> Iterator[Undone]:
    """Undoes the runs that were killed whole, as by a power cut, but no later change."""
    for owners in sorted(_home().glob(f"*/{_OWNERS}"), reverse=True):
        with contextlib.suppress(FileNotFoundError):  # Another process has dealt with it.
            died_at = owners.stat().st_mtime + _SECONDS_BETWEEN_SIGNS
            pids = [int(pid) for pid in owners.read_text().split()]
            if not pids or any(map(_is_running, pids)):
                continue
            owners.unlink()
            log = UndoLog(str(owners.parent))
            history = History(log)
            history.catch_up()
            for path, change in history.changes.items():
                state = state_of(path)
                change.is_shared |= state is not None and state.modified_ns > died_at * 1e9
            if undone := undo_and_discard(log, history):
                yield undone


def _is_running(pid: int) -> bool:
    try:
        return is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False


def _home() -> Path:
    """By host, since a home folder may be shared by machines that cannot see each other's runs."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "gradlint", socket.gethostname())
