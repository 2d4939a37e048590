"""A list of names, short enough for a message."""

from __future__ import annotations

from collections.abc import Sequence

_SHOWN = 3


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _SHOWN
    return ", ".join(names[:_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def quoted(names: Sequence[str]) -> str:
    return listed([f"`{name}`" for name in names])
