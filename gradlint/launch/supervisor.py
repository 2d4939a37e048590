"""Runs the program in a child process, so that there is a report however it ends."""

from __future__ import annotations

import contextlib
import enum
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from gradlint.launch import startup
from gradlint.launch.journal import FOLDER_VARIABLE, Journal, State
from gradlint.launch.options import TraceOptions
from gradlint.results.process import Results

_POLL_SECONDS = 0.05
_SECONDS_TO_AWAIT_OTHERS = 30.0
"""How long a process that has done its steps waits for others that show no sign of work."""
_SECONDS_TO_LEAVE_REPLAY = 2.0


class Ending(enum.Enum):
    EXITED = enum.auto()
    STOPPED = enum.auto()
    HUNG = enum.auto()
    INTERRUPTED = enum.auto()
    REFUSED = enum.auto()


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    status: int
    processes: list[Results]
    states: list[State]


def supervise(arguments: Sequence[str], options: TraceOptions) -> Outcome:
    """`arguments` are what would follow `python`."""
    with tempfile.TemporaryDirectory(prefix="gradlint-") as folder, _signals() as received:
        journal = Journal(Path(folder))
        journal.write_plan(options)
        child = subprocess.Popen([sys.executable, *arguments], env=_environment(folder))
        try:
            ending = _wait(child, journal, received)
        finally:
            if child.poll() != 0 or received:
                _end_processes(child, folder)
        status = 0 if ending is Ending.STOPPED else child.wait()
        return Outcome(
            ending, status, journal.read_processes(), list(journal.read_states().values())
        )


def _environment(folder: str) -> dict[str, str]:
    search_path = [os.path.dirname(startup.__file__), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        FOLDER_VARIABLE: folder,
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        # A launcher that is ended along with its ranks gets no chance to flush.
        "PYTHONUNBUFFERED": "1",
    }


@contextlib.contextmanager
def _signals() -> Iterator[list[int]]:
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _wait(child: subprocess.Popen[bytes], journal: Journal, received: list[int]) -> Ending:
    last_work = time.monotonic()
    while child.poll() is None:
        if received:
            _let_program_react(child, journal, received)
            break
        states = [state for pid, state in journal.read_states().items() if psutil.pid_exists(pid)]
        if any(state.refusal for state in states):
            return Ending.REFUSED
        if any(state.deadline and time.time() > state.deadline for state in states):
            return Ending.HUNG
        if any(state.replaying for state in states) or not any(s.stopped for s in states):
            last_work = time.monotonic()
        elif (
            all(state.stopped for state in states if state.trains)
            or time.monotonic() - last_work > _SECONDS_TO_AWAIT_OTHERS
        ):
            return Ending.STOPPED
        time.sleep(_POLL_SECONDS)
    return Ending.INTERRUPTED if received else Ending.EXITED


def _let_program_react(
    child: subprocess.Popen[bytes], journal: Journal, received: list[int]
) -> None:
    """Give the program the signal and its time, until a second one comes or a replay is stuck."""
    if received[0] != signal.SIGINT or not _terminal_has_told_child():
        child.send_signal(received[0])
    limit = time.monotonic() + _SECONDS_TO_LEAVE_REPLAY
    while child.poll() is None and len(received) == 1:
        if time.monotonic() > limit and any(s.replaying for s in journal.read_states().values()):
            return
        time.sleep(_POLL_SECONDS)


def _terminal_has_told_child() -> bool:
    """Ctrl-C goes to the whole foreground process group."""
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _end_processes(child: subprocess.Popen[bytes], folder: str) -> None:
    """End the run's processes: the child's descendants, and orphans that carry the run's mark."""
    processes = set()
    with contextlib.suppress(psutil.Error):
        if child.returncode is None:
            root = psutil.Process(child.pid)
            processes = {root, *root.children(recursive=True)}
    started = psutil.Process().create_time()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_newer = process.create_time() >= started
            if is_newer and process.environ().get(FOLDER_VARIABLE) == folder:
                processes.add(process)
    # All are frozen first, so that none sees another die and runs its handlers.
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                action(process)
    child.wait()
    limit = time.monotonic() + 5
    while any(map(_is_alive, processes)) and time.monotonic() < limit:
        time.sleep(_POLL_SECONDS / 5)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
