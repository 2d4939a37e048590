"""Keeps Python's garbage collector from walking a large graph's records again and again."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Iterable, Iterator

from torch.autograd.graph import Node

from gradlint.runtime.record import ownership

_LARGE_GRAPH = 2000
_SELDOM = 1009
"""Collections of the middle generation between two full ones. Python's own number is 10."""


@contextlib.contextmanager
def sparing(roots: Iterable[Node | None]) -> Iterator[None]:
    """For one backward pass and its review. Young garbage is collected as ever."""
    young, middle, old = gc.get_threshold()
    beyond = itertools.islice(ownership.walk(roots), _LARGE_GRAPH, None)
    is_needed = 0 < old < _SELDOM and next(beyond, None) is not None
    if is_needed:
        gc.set_threshold(young, middle, _SELDOM)
    try:
        yield
    finally:
        # The program may have set its own in a hook.
        if is_needed and (now := gc.get_threshold())[2] == _SELDOM:
            gc.set_threshold(*now[:2], old)
