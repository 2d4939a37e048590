"""A progress bar for the checks, on a terminal only."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_WIDTH = 24
_SECONDS_BETWEEN_DRAWS = 0.25


def progress(items: Sequence[_Item], label: str) -> Iterator[_Item]:
    stream = sys.__stderr__
    if stream is None or not stream.isatty() or os.environ.get("LOCAL_RANK", "0") != "0":
        yield from items
        return
    drawn = started = time.monotonic()
    try:
        for done, item in enumerate(items):
            if time.monotonic() - drawn > _SECONDS_BETWEEN_DRAWS:
                bar = "#" * (_WIDTH * done // len(items))
                stream.write(f"\r{label} [{bar:<{_WIDTH}}] {done}/{len(items)} calls\x1b[K")
                stream.flush()
                drawn = time.monotonic()
            yield item
    finally:
        if drawn != started:
            stream.write("\r\x1b[K")
            stream.flush()
