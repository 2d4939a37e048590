"""Inside a worker: answers the command's requests, one at a time."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

import psutil

from gradlint.config import ConfigError
from gradlint.core.options import UnsupportedTorch
from gradlint.core.processes import end, family_of, is_alive, save_coverage
from gradlint.discover import messages
from gradlint.discover.messages import REPLY, REQUEST, STACK, STATUS, RequestRaised, collect, post


def serve(folder: Path, command: psutil.Process) -> NoReturn:
    """Never returns, so that no exit hook of the tested code runs."""
    try:
        _Service(folder, command).run()
    finally:
        os._exit(1)


class _Service:
    def __init__(self, folder: Path, command: psutil.Process) -> None:
        self._folder, self._command, self._pid = folder, command, os.getpid()
        self._copies: dict[int, Path] = {}
        self._stack = (folder / STACK).open("w")
        faulthandler.enable(self._stack, all_threads=False)
        if sys.platform != "win32":
            faulthandler.register(signal.SIGUSR1, self._stack, all_threads=False)
        with contextlib.suppress(OSError):  # If memory runs out, Linux should pick this process.
            Path("/proc/self/oom_score_adj").write_text("1000")

    def run(self) -> None:
        while is_alive(self._command):
            for request in collect(self._folder, REQUEST):
                reply = self._guarded(request)
                if os.getpid() != self._pid:  # The tested code forked, and both came back.
                    return
                save_coverage()
                post(self._folder, REPLY, reply)
            self._reap()
            time.sleep(messages.POLL_SECONDS)
        end(family_of(self._pid) - {psutil.Process()})

    def _guarded(self, request: object) -> object:
        try:
            return self._answer(request)
        except (ConfigError, UnsupportedTorch) as error:
            return RequestRaised(str(error), is_usage=True)
        except BaseException as error:
            return RequestRaised(_described(error), traceback.format_exc())

    def _answer(self, request: object) -> object:
        if isinstance(request, messages.Fork):
            return self._fork(request.folder)
        # Imported here, so that a broken torch is an answer too.
        return importlib.import_module("gradlint.discover.answers").answer(request)

    def _fork(self, folder: Path) -> int:
        gc.freeze()  # Or the copy's collector would touch, and so copy, every page.
        if pid := os.fork():
            self._copies[pid] = folder
            return pid
        os.setsid()
        serve(folder, self._command)

    def _reap(self) -> None:
        """Only its parent can learn how a process ended."""
        for pid, folder in list(self._copies.items()):
            try:
                ended, status = os.waitpid(pid, os.WNOHANG)
            except ChildProcessError:  # The tested code has a handler for SIGCHLD.
                ended, status = pid, 0
            if ended:
                del self._copies[pid]
                post(folder, STATUS, os.waitstatus_to_exitcode(status))


def _described(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return ": ".join([type(error).__name__, *lines[:1]])[:300]
