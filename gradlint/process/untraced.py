"""Looks out for processes of the run that use torch without a tracer."""

from __future__ import annotations

import contextlib
import os
import shlex
import textwrap
import time

import psutil

from gradlint.core import marks

_SECONDS_BETWEEN_LOOKS = 0.1
"""Well below the time that importing torch takes."""
_SHARE_OF_TIME = 0.1


class Lookout:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._next_look = 0.0
        self._last_seen: set[tuple[int, str]] = set()
        self._found: set[tuple[int, str]] = set()

    def look(self) -> None:
        if time.monotonic() < self._next_look:
            return
        began, seen = time.process_time(), set()
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if not marks.is_armed(self._folder, process.pid) and _uses_torch(process):
                    seen.add((process.pid, _command_of(process)))
        # Seen only once, it may be a traced process between its `fork` and its `exec`.
        self._found |= seen & self._last_seen
        self._last_seen = seen
        pause = (time.process_time() - began) / _SHARE_OF_TIME
        self._next_look = time.monotonic() + max(_SECONDS_BETWEEN_LOOKS, pause)

    def commands(self) -> list[str]:
        return sorted({text for pid, text in self._found if not marks.is_armed(self._folder, pid)})


def _uses_torch(process: psutil.Process) -> bool:
    parent = process.parent()
    if parent is None or process.cmdline() in ([], parent.cmdline()):
        return False  # A fork is as traced as its parent.
    if not hasattr(process, "memory_maps"):  # macOS does not tell, so any Python counts.
        return process.name().lower().startswith("python")
    return any("torch_python" in mapping.path for mapping in process.memory_maps())


def _command_of(process: psutil.Process) -> str:
    program, *arguments = process.cmdline() or [process.name()]
    command = shlex.join([os.path.basename(program), *arguments])
    return textwrap.shorten(command, 200, placeholder=" ...")
