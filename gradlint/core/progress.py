"""A progress bar for the checks, on a terminal only."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_WIDTH = 24
_SECONDS_BETWEEN_DRAWS = 0.25


class Bar:
    def __init__(self) -> None:
        stream = sys.__stderr__
        is_shown = stream is not None and stream.isatty()
        self._stream = stream if is_shown and os.environ.get("LOCAL_RANK", "0") == "0" else None
        self._drawn = self._started = time.monotonic()

    def draw(self, label: str, done: int, total: int, unit: str) -> None:
        if self._stream and time.monotonic() - self._drawn > _SECONDS_BETWEEN_DRAWS:
            bar = "#" * (_WIDTH * done // max(total, 1))
            self._write(f"{label} [{bar:<{_WIDTH}}] {done}/{total} {unit}")
            self._drawn = time.monotonic()

    def close(self) -> None:
        if self._drawn != self._started:
            self._write("")

    def _write(self, line: str) -> None:
        assert self._stream is not None
        with contextlib.suppress(OSError):  # The terminal has hung up.
            self._stream.write(f"\r{line}\x1b[K")
            self._stream.flush()


def progress(items: Sequence[_Item], label: str) -> Iterator[_Item]:
    with contextlib.closing(Bar()) as bar:
        for done, item in enumerate(items):
            bar.draw(label, done, len(items), "calls")
            yield item
