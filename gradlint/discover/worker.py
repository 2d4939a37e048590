"""The command's handle on one worker process, which it holds to limits of time and memory."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from gradlint.core.findings import display_path
from gradlint.core.marks import FOLDER_VARIABLE, traced_environment
from gradlint.core.processes import death, family_of, is_alive
from gradlint.discover.messages import (
    POLL_SECONDS,
    REPLY,
    REQUEST,
    STACK,
    STATUS,
    Fork,
    RequestRaised,
    collect,
    post,
)
from gradlint.undo.guardian import end_writers

_PROGRAM = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import pathlib, psutil, gradlint.discover.service as service
service.serve(pathlib.Path(sys.argv[1]), psutil.Process(int(sys.argv[2])))
"""
_DEFAULTS = {
    "PYTHONHASHSEED": "0",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asks for a GPU in a way that a fork survives.
    "TORCH_COMPILE_DISABLE": "1",  # Compiling would use up a Function's time.
    "MPLBACKEND": "agg",
}
# The workers fill the cores, and a pool of threads does not survive a fork.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_FRAME = re.compile(r'File "(.+)", line (\d+) in')
_PLUMBING = re.compile(r"^<|[/\\]torch[/\\]")
_SECONDS_TO_FORK = 60.0


class Stopped(Exception):
    """The run is being ended."""


class WorkerLost(Exception):
    """The worker died or was ended. The message completes a sentence about what it was running."""


class Crashed(WorkerLost):
    """The worker died by itself, this many seconds into a request."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Refused(Exception):
    """The request raised in the worker, which lives on."""

    def __init__(self, raised: RequestRaised) -> None:
        super().__init__(raised.description)
        self.raised = raised


@dataclass(frozen=True)
class WorkerLimits:
    """What the workers of one run share."""

    folder: str
    memory: int
    """The bytes that a worker may take for one request."""
    import_seconds: float
    stop: threading.Event


class _Stopwatch:
    """The time that a process computes or sleeps, but not the time that it waits for a core."""

    def __init__(self, process: psutil.Process) -> None:
        self._process, self._spent = process, 0.0
        self._wall, self._cpu = time.monotonic(), self._state()[0]

    def read(self) -> float:
        wall, (cpu, is_running) = time.monotonic(), self._state()
        self._spent += max(cpu - self._cpu, 0.0) if is_running else wall - self._wall
        self._wall, self._cpu = wall, cpu
        return self._spent

    def _state(self) -> tuple[float, bool]:
        try:
            return sum(
                self._process.cpu_times()[:2]
            ), self._process.status() == psutil.STATUS_RUNNING
        except psutil.Error:
            return 0.0, False


class Worker:
    def __init__(
        self,
        run: WorkerLimits,
        folder: Path,
        pid: int,
        child: subprocess.Popen[bytes] | None = None,
    ) -> None:
        self._run, self._folder, self._child = run, folder, child
        self._process, self._lock = psutil.Process(pid), threading.Lock()

    @classmethod
    def start(cls, run: WorkerLimits) -> Worker:
        """A new Python, out of the terminal's reach, and with no streams to disturb."""
        folder = Path(tempfile.mkdtemp(dir=run.folder))
        environment = {**_DEFAULTS, **os.environ, **_ONE_THREAD, FOLDER_VARIABLE: run.folder}
        child = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, str(folder), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=traced_environment(environment, run.folder),
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        return cls(run, folder, child.pid, child)

    def fork(self) -> Worker:
        folder = Path(tempfile.mkdtemp(dir=self._run.folder))
        try:
            return Worker(self._run, folder, self.ask(Fork(folder), _SECONDS_TO_FORK))
        except psutil.NoSuchProcess as error:
            raise WorkerLost("ended at once") from error

    def ask(self, request: object, seconds: float, flag: str = "", *, is_ours: bool = False) -> Any:
        """`flag` is the option that sets `seconds`. Our own requests may take any memory."""
        with self._lock:
            watch, before, deadline = _Stopwatch(self._process), self._memory(), seconds
            post(self._folder, REQUEST, request)
            while not (replies := collect(self._folder, REPLY)):
                if self._run.stop.wait(POLL_SECONDS):
                    raise Stopped
                spent = watch.read()
                if not is_alive(self._process):
                    raise Crashed(f"{self._death()}{self._place()}", spent)
                if not is_ours and self._memory() - before > self._run.memory:
                    size = f"{self._run.memory / 2**30:.2g} GiB"
                    raise self._ended(f"took more than {size} of memory (`--max-memory`)")
                if spent > deadline:
                    # An import that a call makes is not its fault.
                    if spent < self._run.import_seconds and "<frozen importlib" in self._look():
                        deadline += seconds
                        continue
                    raise self._ended(f"took more than {seconds:g} s{f' (`{flag}`)' * bool(flag)}")
        if isinstance(replies[0], RequestRaised):
            raise Refused(replies[0])
        return replies[0]

    def close(self) -> None:
        if self._process.is_running():
            end_writers(family_of(self._process.pid), self._run.folder)
        if sys.platform != "win32":
            # What it started and let go of is still in its group.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        if self._child is not None:
            self._child.wait()

    def _memory(self) -> int:
        try:
            return int(self._process.memory_info().rss)
        except psutil.Error:
            return 0

    def _ended(self, why: str) -> WorkerLost:
        self._look()
        self.close()
        return WorkerLost(f"{why}{self._place()}")

    def _look(self) -> str:
        """Has the worker write down where it is."""
        if sys.platform != "win32":
            with contextlib.suppress(psutil.Error):
                self._process.send_signal(signal.SIGUSR1)
                time.sleep(10 * POLL_SECONDS)
        return self._stack()

    def _stack(self) -> str:
        try:
            dumps = (self._folder / STACK).read_text(errors="replace")
        except OSError:
            return ""
        return dumps.rpartition("(most recent call first)")[2]

    def _death(self) -> str:
        if self._child is not None:
            return death(self._child.wait())
        deadline = time.monotonic() + 2
        while not (statuses := collect(self._folder, STATUS)) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return death(statuses[0]) if statuses else "died"

    def _place(self) -> str:
        """The innermost line of the tested code on the stack that the worker left behind."""
        for path, line in _FRAME.findall(self._stack()):
            if not (_PLUMBING.search(path) or _is_ours_or_pythons(path)):
                return f" at {display_path(path)}:{line}"
        return ""


def _is_ours_or_pythons(path: str) -> bool:
    import gradlint.runtime

    ours = (*gradlint.__path__, *gradlint.runtime.__path__)
    is_pythons = path.startswith(sysconfig.get_path("stdlib")) and "-packages" not in path
    return is_pythons or path.startswith(tuple(os.path.join(each, "") for each in ours))
