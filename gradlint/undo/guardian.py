"""The process that undoes a run's changes. It outlives gradlint, if gradlint is killed."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import psutil

from gradlint.core.processes import end, freeze, marked
from gradlint.output.text import harmless
from gradlint.results.undone import Undone
from gradlint.undo import log as events
from gradlint.undo import stores
from gradlint.undo.history import History
from gradlint.undo.log import UndoLog
from gradlint.undo.writers import WriterWatch, open_for_writing

_PROGRAM = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry]
from gradlint.undo.guardian import guard
guard(*sys.argv[1:])
"""
_KEEP, _UNDO = b"k", b"u"
_SECONDS_BETWEEN_LOOKS = 0.1
_SHARE_OF_TIME = 0.05


class Guardian:
    """gradlint's handle on that process. The run's changes are undone unless `keep` is called."""

    def __init__(self, run_folder: str) -> None:
        for undone in stores.recover_abandoned():
            _say(f"An earlier run was killed. {undone.sentence()}")
        self._log = stores.new_store()
        self._log.create(run_folder)
        stores.add_owner(self._log)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, run_folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def keep(self) -> None:
        self._process.communicate(_KEEP)
        stores.discard(self._log)

    def undo(self) -> Undone:
        """The run's processes must have ended."""
        reply, _ = self._process.communicate(_UNDO)
        if reply:
            undone: Undone = pickle.loads(reply)
            return undone
        return stores.undo_and_discard(self._log, History(self._log))  # The guardian was killed.


def end_writers(processes: set[psutil.Process], run_folder: str) -> None:
    """Kills processes of the run, and logs the files that they leave half written."""
    freeze(processes)
    if log := UndoLog.of_run(run_folder):
        for file in open_for_writing(processes):
            log.write(events.UNFINISHED, file.path)
    end(processes)


def guard(run_folder: str) -> None:
    started = psutil.Process().create_time()
    if hasattr(os, "fork") and os.fork():  # An orphan is spared when gradlint's tree is killed.
        os._exit(0)
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # As from a scheduler that ends a whole job.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    log = UndoLog.of_run(run_folder)
    assert log is not None
    stores.add_owner(log)
    history = History(log)
    watch = WriterWatch(history)
    order = _await_order(log, watch, lambda: marked(run_folder, started))
    if order == _KEEP:
        return
    if order != _UNDO:
        # The run may have been killed along with gradlint, and can no longer show its open files.
        for path in watch.open_now:
            log.write(events.UNFINISHED, path)
    end_writers(marked(run_folder, started), run_folder)
    watch.look(set)
    undone = stores.undo_and_discard(log, history)
    with contextlib.suppress(OSError):  # Nobody is left to read it.
        if order == _UNDO:
            pickle.dump(undone, sys.stdout.buffer)
        else:
            shutil.rmtree(run_folder, ignore_errors=True)
            if undone:
                _say(f"gradlint was killed. {undone.sentence()}")


def _say(line: str) -> None:
    print(harmless(line), file=sys.stderr, flush=True)


def _await_order(log: UndoLog, watch: WriterWatch, run: Callable[[], set[psutil.Process]]) -> bytes:
    """Empty if gradlint died without giving one."""
    orders: list[bytes] = []
    reader = threading.Thread(target=lambda: orders.append(os.read(sys.stdin.fileno(), 1)))
    reader.start()

    while not orders:
        began = time.process_time()
        stores.show_life(log)
        watch.look(run)
        reader.join(max(_SECONDS_BETWEEN_LOOKS, (time.process_time() - began) / _SHARE_OF_TIME))
    return orders[0]
