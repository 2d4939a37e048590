"""Hands out workers that have imported a module, and pays for each import only once.

A host is an idle worker that has imported torch, a package or a module, and is only ever forked.
The host of `a.b` is a fork of the host of `a`, so no import spoils a module that does not need it.
Where a fork would not work, the imports are repeated in a copy from higher up, or in a new Python.
"""

from __future__ import annotations

import collections
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gradlint.config import settings_for
from gradlint.discover.messages import ImportModule, Rehearse, Start, WorkerSetting
from gradlint.discover.naming import Source
from gradlint.discover.targets import configured_at
from gradlint.discover.worker import Refused, Worker, WorkerLimits, WorkerLost

CAN_FORK = sys.platform == "linux"
"""macOS has `fork`, but its system libraries do not survive one."""
_SECONDS_TO_START = 600.0

_Key = tuple[str | None, str]


class ImportFailed(Exception):
    """The message is the reason to give for the module's Functions."""


@dataclass
class _Host:
    lock: threading.Lock = field(default_factory=threading.Lock)
    worker: Worker | None = None
    is_forkable: bool = field(default_factory=lambda: CAN_FORK)
    failure: str | None = None


class Hosts:
    def __init__(self, run: WorkerLimits, sources: Sequence[Source], seed: int) -> None:
        self._run, self._seconds, self._seed = run, run.import_seconds, seed
        self._users = collections.Counter(key for source in sources for key in _lineage(source))
        self._hosts = {key: _Host() for key in self._users}
        self._first, self._lock = _Host(), threading.Lock()
        self._device: str | None = None

    def start(self, device: str | None) -> WorkerSetting:
        self._first.worker = Worker.start(self._run)
        setting: WorkerSetting = self._first.worker.ask(
            Start(device), _SECONDS_TO_START, is_ours=True
        )
        self._device = setting.device
        # A device that does not work is named now, and not once for each Function.
        tried = self._copy([], True) if CAN_FORK else self._ready(self._first.worker, True)
        tried.close()
        return setting

    def worker_for(self, source: Source, *, rehearses: bool) -> Worker:
        """A worker of the caller's own, which has imported the module."""
        keys = _lineage(source)
        for depth, key in enumerate(keys):
            host = self._hosts[key]
            with host.lock:
                if host.worker is None and host.is_forkable and host.failure is None:
                    try:
                        host.worker, host.is_forkable = self._importer(source, depth, False)
                    except ImportFailed as error:
                        host.failure = str(error)
            if host.failure is not None:
                raise ImportFailed(host.failure)
        return self._importer(source, len(keys) - 1, rehearses)[0]

    def release(self, source: Source) -> None:
        """Nothing more will be asked for this module."""
        for key in reversed(_lineage(source)):
            with self._lock:
                self._users[key] -= 1
                is_unused = not self._users[key]
            if is_unused and (worker := self._hosts[key].worker):
                worker.close()

    def close(self) -> None:
        if self._first.worker is not None:
            self._first.worker.close()

    def _importer(self, source: Source, depth: int, rehearses: bool) -> tuple[Worker, bool]:
        keys = _lineage(source)[: depth + 1]
        name, worker = keys[-1][1], self._copy(keys, rehearses)
        path = source.path if name == source.module else None
        first = (source.root,) if source.root else ()
        request = ImportModule(name, path, first, tuple(_other_folders(source)), self._seed)
        try:
            return worker, worker.ask(request, self._seconds, "--import-timeout")
        except (WorkerLost, Refused) as error:
            worker.close()
            verb = "raised " * isinstance(error, Refused)
            raise ImportFailed(f"importing `{name}` {verb}{error}") from error

    def _copy(self, keys: list[_Key], rehearses: bool) -> Worker:
        """From the deepest host whose copies work."""
        for host in [*(self._hosts[key] for key in reversed(keys)), self._first]:
            if host.worker is not None and host.is_forkable:
                try:
                    return self._ready(host.worker.fork(), rehearses)
                except (WorkerLost, Refused):
                    host.is_forkable = False
        worker = Worker.start(self._run)
        worker.ask(Start(self._device), _SECONDS_TO_START, is_ours=True)
        return self._ready(worker, rehearses)

    def _ready(self, worker: Worker, rehearses: bool) -> Worker:
        try:
            if rehearses:
                worker.ask(Rehearse(str(self._device)), max(self._seconds, 60), is_ours=True)
        except (WorkerLost, Refused):
            worker.close()
            raise
        return worker


def _lineage(source: Source) -> list[_Key]:
    parts = source.module.split(".")
    return [(source.root, ".".join(parts[: depth + 1])) for depth in range(len(parts))]


def _other_folders(source: Source) -> Iterator[str]:
    """A loose file imports its neighbours, and a declared example lives in the project."""
    folder = os.path.dirname(source.path)
    if not os.path.exists(os.path.join(folder, "__init__.py")):
        yield folder
    for project in filter(None, (settings_for(configured_at(source.path)).root, os.getcwd())):
        yield from filter(os.path.isdir, (project, os.path.join(project, "src")))
