"""Drops what one thread prints, logs and warns of. Other threads go on being heard."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _Muting(threading.local):
    is_muted = False

    def match(self, message: str) -> bool:
        """Lets this stand as the pattern of a warning filter."""
        return self.is_muted


_thread = _Muting()
_FILTER: Any = ("ignore", _thread, Warning, None, 0)


class _Stream:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if _thread.is_muted else int(self._stream.write(text) or 0)

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    handle = logging.Logger.handle

    def handle_others(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not _thread.is_muted:
            handle(logger, record)

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _thread, "is_muted", _thread.is_muted)
        _thread.is_muted = True
        _stand_in(stack, logging.Logger, "handle", handle_others)
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not None:
                _stand_in(stack, sys, name, _Stream(stream))
        # Not by `simplefilter`, which would make the program repeat its once-only warnings.
        filters: Any = warnings.filters
        filters.insert(0, _FILTER)
        stack.callback(lambda: _FILTER in filters and filters.remove(_FILTER))
        yield


def _stand_in(stack: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    """If another thread has replaced it meanwhile, that stands."""
    original = getattr(owner, name)
    setattr(owner, name, value)

    @stack.callback
    def undo() -> None:
        if getattr(owner, name) is value:
            setattr(owner, name, original)
