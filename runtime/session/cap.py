"""A limit on the calls that are checked for each custom Function, over any number of traces."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable

_LEAST_ALIKE = 2
"""Stale state shows only between two calls."""
_LONGEST_CALL = 30
"""A check that has begun may overrun the limit on work this many times."""
_KINDS = 4
"""Calls that are alike share a part of the limit, so that one loop does not use it all."""


class CallCap:
    def __init__(self, limit: int | None = None, most_work: float = math.inf) -> None:
        """`most_work` is in torch calls, which the replays of a solver make by the million."""
        self._most_work = most_work
        self.most_work_of_a_call = _LONGEST_CALL * most_work
        self._work: collections.Counter[str] = collections.Counter()
        self._limit = limit or math.inf
        self._alike = max(_LEAST_ALIKE, limit // _KINDS) if limit else math.inf
        self._calls: collections.Counter[str] = collections.Counter()
        self._kinds: collections.Counter[tuple[str, Hashable]] = collections.Counter()
        self._recent: list[tuple[str, Hashable]] = []

    def is_full(self, name: str) -> bool:
        return self._calls[name] >= self._limit or self.is_exhausted(name)

    def is_exhausted(self, name: str) -> bool:
        return self._work[name] >= self._most_work

    def charge(self, name: str, work: int) -> None:
        self._work[name] += work

    def has_room(self, name: str, kind: Hashable) -> bool:
        return not self.is_full(name) and self._kinds[name, kind] < self._alike

    def has_taken(self, name: str, kind: Hashable) -> bool:
        return self._kinds[name, kind] > 0

    def take(self, name: str, kind: Hashable) -> bool:
        if has_room := self.has_room(name, kind):
            self._calls[name] += 1
            self._kinds[name, kind] += 1
            self._recent.append((name, kind))
        return has_room

    def forget(self, name: str) -> None:
        del self._calls[name], self._work[name]
        self._recent = [each for each in self._recent if each[0] != name]
        for key in [key for key in self._kinds if key[0] == name]:
            del self._kinds[key]

    def settle(self, refunded: set[str]) -> None:
        """Give these Functions back the calls that they took since the last time."""
        for name, kind in self._recent:
            self._calls[name] -= name in refunded
            self._kinds[name, kind] -= name in refunded
        for name in refunded:
            self._work.pop(name, None)
        self._recent.clear()
