"""Inside a worker: answers the command's requests, one at a time."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

import psutil

from gradlint.config import ConfigError
from gradlint.findings import display_path
from gradlint.launch.options import UnsupportedTorch
from gradlint.launch.processes import end, family_of, is_alive
from gradlint.testing import messages
from gradlint.testing.messages import REPLY, REQUEST, STACK, STATUS, Raised, collect, post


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
            faulthandler.register(signal.SIGUSR1, self._stack, all_threads=True)
        with contextlib.suppress(OSError):  # If memory runs out, Linux should pick this process.
            Path("/proc/self/oom_score_adj").write_text("1000")

    def run(self) -> None:
        while is_alive(self._command):
            for request in collect(self._folder, REQUEST):
                reply = self._guarded(request)
                if os.getpid() != self._pid:  # The tested code forked, and both came back.
                    return
                post(self._folder, REPLY, reply)
            self._reap()
            time.sleep(messages.POLL_SECONDS)
        end(family_of(self._pid) - {psutil.Process()})

    def _guarded(self, request: object) -> object:
        try:
            return self._answer(request)
        except (ConfigError, UnsupportedTorch) as error:
            return Raised(str(error), is_usage=True)
        except BaseException as error:
            return Raised(_described(error), traceback.format_exc())

    def _answer(self, request: object) -> object:
        from gradlint.runtime.inputs import devices, discovery

        match request:
            case messages.Start():
                return _start(request.device)
            case messages.Fork():
                return self._fork(request.folder)
            case messages.Import():
                devices.seed_all(request.seed)
                _import(request)
                return threading.active_count() == 1
            case messages.Rehearse():
                return devices.rehearse(request.device)
            case messages.List():
                return _list(request)
            case messages.Examine():
                from gradlint.launch.monitor import Monitor
                from gradlint.runtime.inputs import examination, interpreter

                listed = request.listed
                subject = discovery.subject_of(request.module, listed.name, listed.attribute)
                devices.seed_all(request.seed)
                found = examination.examine(
                    subject,
                    request.options,
                    seed=request.seed,
                    device=request.device,
                    seconds=request.seconds,
                    monitor=Monitor(),
                )
                return interpreter.reviewed(found)
        raise TypeError(f"unknown request {request!r}")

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


def _start(asked: str | None) -> messages.Setting:
    from gradlint.runtime.inputs import devices, discovery, interpreter

    device = devices.choose(asked)
    interprets_triton = interpreter.install(device)
    discovery.watch_registrations()
    importlib.import_module("gradlint.runtime.inputs.examination")
    devices.preload()
    return messages.Setting(device, interprets_triton, devices.torch_version())


def _import(request: messages.Import) -> None:
    sys.path[:0] = [folder for folder in request.first if folder not in sys.path]
    sys.path += [folder for folder in request.last if folder not in sys.path]
    sys.argv = [request.path or request.module]
    module = importlib.import_module(request.module)
    found = getattr(module, "__file__", None)
    if request.path and not (found and os.path.samefile(found, request.path)):
        owner = display_path(found) if found else "another module"
        raise ImportError(f"the name `{request.module}` is taken by {owner}")


def _list(request: messages.List) -> list[messages.Listed]:
    from gradlint.runtime.inputs import discovery

    found: list[tuple[str | None, discovery.Subject]] = []
    listed = []
    for attribute in request.attributes:
        name = f"{request.module}.{attribute}"
        try:
            found.append((attribute, discovery.subject_of(request.module, name, attribute)))
        except discovery.NoSubject as error:
            is_mistaken = not isinstance(error, discovery.Abstract)
            listed.append(messages.Listed(name, attribute, name, (), str(error), is_mistaken))
    if request.is_whole:
        found += [(None, subject) for subject in discovery.subjects_in(request.module)]
        names = discovery.abstract_in(request.module)
        listed += [messages.Listed("", definition=name) for name in names]
    return listed + [
        messages.Listed(each.name, asked, discovery.source_name(each), discovery.parameters(each))
        for asked, each in found
    ]


def _described(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return ": ".join([type(error).__name__, *lines[:1]])[:300]
