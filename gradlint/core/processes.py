"""Catches the signals that end a run, and ends its processes."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import NoReturn

import psutil

from gradlint.core.marks import FOLDER_VARIABLE

_POLL_SECONDS = 0.01


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and under `nohup` the program must go on ignoring it.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in numbers
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def family_of(pid: int) -> set[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return {root, *root.children(recursive=True)}
    except psutil.Error:
        return set()


def marked(run_folder: str, started: float | None = None) -> set[psutil.Process]:
    """The processes of a run, orphans included: its folder is in their environment."""
    processes, started = set(), started or psutil.Process().create_time()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_later = process.create_time() >= started
            if is_later and process.environ().get(FOLDER_VARIABLE) == run_folder:
                processes.add(process)
    return processes


def freeze(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.suspend()


def end(processes: Collection[psutil.Process]) -> None:
    freeze(processes)  # So that none sees another die, and runs its handlers.
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    limit = time.monotonic() + 5
    while any(map(is_alive, processes)) and time.monotonic() < limit:
        time.sleep(_POLL_SECONDS)


def wait_to_be_ended(supervisor: int, announce: Callable[[], None]) -> NoReturn:
    """Exiting would make a launcher or another rank go on, or run its error handlers."""
    files = [item for item in gc.get_objects() if issubclass(type(item), io.IOBase)]
    for stream in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(Exception):
            stream.flush()
    save_coverage()
    try:
        announce()
        while psutil.pid_exists(supervisor):
            time.sleep(0.1)
    finally:
        os._exit(0)


def save_coverage() -> None:
    """In a process that `end` is to kill: coverage.py would otherwise save only at exit."""
    with contextlib.suppress(Exception):  # Seldom is it imported, and running.
        sys.modules["coverage"].Coverage.current().save()


def death(status: int) -> str:
    if -status in set(signal.Signals):
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
