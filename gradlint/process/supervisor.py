"""Runs the program in a child process, so that there is a report however it ends."""

from __future__ import annotations

import enum
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from gradlint.core.marks import FOLDER_VARIABLE, traced_environment
from gradlint.core.options import TraceOptions
from gradlint.core.processes import caught_signals, family_of, marked
from gradlint.process.journal import Journal, State
from gradlint.process.program import BadProgram
from gradlint.process.untraced import Lookout
from gradlint.results.process import Results
from gradlint.results.undone import Undone
from gradlint.undo.guardian import Guardian, end_writers

_POLL_SECONDS = 0.05
_SECONDS_TO_AWAIT_OTHERS = 30.0
"""How long a process that has done its steps waits for others that show no sign of work."""
_SECONDS_TO_LEAVE_REPLAY = 2.0
_SECONDS_AFTER_HANGUP = 5.0
"""Nobody is left to send a second signal to a program that ignores the first."""


class Ending(enum.Enum):
    EXITED = enum.auto()
    STOPPED = enum.auto()
    HUNG = enum.auto()
    INTERRUPTED = enum.auto()
    REFUSED = enum.auto()


@dataclass(frozen=True)
class TraceOutcome:
    ending: Ending
    status: int
    processes: list[Results]
    states: list[State]
    untraced: list[str]
    """The commands of the processes that used torch without a tracer."""
    undone: Undone


def supervise(command: Sequence[str], options: TraceOptions) -> TraceOutcome:
    # Windows cannot delete a file that a surviving process holds open.
    scratch = tempfile.TemporaryDirectory(prefix="gradlint-", ignore_cleanup_errors=True)
    with scratch as folder, caught_signals() as received:
        journal, lookout = Journal(Path(folder)), Lookout(folder)
        journal.write_plan(options)
        # A program that is let finish keeps its checkpoints, whatever becomes of gradlint.
        guardian = Guardian(folder) if options.steps is not None else None
        try:
            ending, status = _run(command, journal, lookout, received)
        except BaseException:
            _settle_files(guardian, is_own_end=False)
            raise
        states = list(journal.read_states().values())
        is_own_end = ending is Ending.EXITED and not any(state.replaying for state in states)
        undone = _settle_files(guardian, is_own_end=is_own_end)
        return TraceOutcome(
            ending, status, journal.read_processes(), states, lookout.commands(), undone
        )


def supervise_and_undo(
    command: Sequence[str], folder: Path, *, directory: Path | None, is_quiet: bool
) -> TraceOutcome:
    """For a run whose plan is in the folder. Its writes are undone, however it ends."""
    with caught_signals() as received:
        journal, lookout, guardian = Journal(folder), Lookout(str(folder)), Guardian(str(folder))
        output = subprocess.DEVNULL if is_quiet else None
        try:
            ending, status = _run(
                command,
                journal,
                lookout,
                received,
                # The order of a set of strings must be the same in every run.
                defaults={"PYTHONHASHSEED": "0"},
                cwd=directory,
                stdout=output,
                stderr=output,
            )
        finally:
            undone = _settle_files(guardian, is_own_end=False)
        states = list(journal.read_states().values())
        return TraceOutcome(ending, status, [], states, lookout.commands(), undone)


def _run(
    command: Sequence[str], journal: Journal, lookout: Lookout, received: list[int], **options: Any
) -> tuple[Ending, int]:
    folder = str(journal.folder)
    child = _start(command, folder, **options)
    try:
        ending = _wait(child, journal, lookout, received)
    finally:
        if child.poll() != 0 or received:
            family = family_of(child.pid) if child.returncode is None else set()
            end_writers(family | marked(folder), folder)
        status = child.wait()
    return ending, 0 if ending is Ending.STOPPED else status


def _settle_files(guardian: Guardian | None, *, is_own_end: bool) -> Undone:
    if guardian and not is_own_end:
        return guardian.undo()
    if guardian:
        guardian.keep()
    return Undone()


def _start(
    command: Sequence[str], folder: str, defaults: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """`defaults` are for the environment, and `options` for `Popen`."""
    # Unbuffered, as a launcher that is ended along with its ranks gets no chance to flush.
    environment = {
        **(defaults or {}),
        **os.environ,
        FOLDER_VARIABLE: folder,
        "PYTHONUNBUFFERED": "1",
    }
    try:
        return subprocess.Popen(command, env=traced_environment(environment, folder), **options)
    except OSError as error:
        raise BadProgram(f"cannot run {command[0]}: {error.strerror}") from error


def _wait(
    child: subprocess.Popen[bytes], journal: Journal, lookout: Lookout, received: list[int]
) -> Ending:
    last_work = time.monotonic()
    while child.poll() is None:
        if received:
            _let_program_react(child, journal, received)
            break
        lookout.look()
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
    told = time.monotonic()
    while child.poll() is None and len(received) == 1:
        waited, states = time.monotonic() - told, journal.read_states().values()
        if waited > _SECONDS_TO_LEAVE_REPLAY and any(state.replaying for state in states):
            return
        if waited > _SECONDS_AFTER_HANGUP and received[0] == getattr(signal, "SIGHUP", None):
            return
        time.sleep(_POLL_SECONDS)


def _terminal_has_told_child() -> bool:
    """Ctrl-C goes to the whole foreground process group."""
    if sys.platform == "win32":  # To the whole console; and `send_signal` refuses SIGINT there.
        return True
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
