"""A limit on the calls that are checked for each custom Function, over any number of traces."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field

from gradlint.runtime.record.call import CallKind

_LEAST_ALIKE = 2
"""Stale state shows only between two calls."""
_LONGEST_CALL = 30
"""A check that has begun may overrun the limit on work this many times."""
_KINDS = 4
"""Calls that are alike share a part of the limit, so that one loop does not use it all."""
_MOST_NUMBERS = 16
"""How many values of a numeric option count as new cases. A scheduled rate has one in every
call."""

_Setting = tuple[int, object]
"""An option's position and value."""


@dataclass
class _Usage:
    """What one Function has used of the cap."""

    work: int = 0
    kinds: collections.Counter[CallKind] = field(default_factory=collections.Counter)
    settings: collections.Counter[_Setting] = field(default_factory=collections.Counter)
    """The calls that were taken with each."""
    begun: set[_Setting] = field(default_factory=set)
    """The option settings with which a check has begun."""

    def add(self, kind: CallKind, calls: int) -> None:
        self.kinds[kind] += calls
        self.settings.update(dict.fromkeys(enumerate(kind.options), calls))

    def cases_in(self, kind: CallKind) -> list[_Setting]:
        """The settings that make the call a case of its own."""
        numbers = collections.Counter(at for at, value in self.settings if _is_number(value))
        return [
            (at, value)
            for at, value in enumerate(kind.options)
            if (at, value) in self.settings or not _is_number(value) or numbers[at] < _MOST_NUMBERS
        ]


class CallCap:
    """A call with a new value of an option is a new case, and is checked past the limit."""

    def __init__(self, limit: int | None = None, most_work: float = math.inf) -> None:
        """`most_work` is in torch calls, which the replays of a solver make by the million."""
        self._most_work = most_work
        self.most_work_of_a_call = _LONGEST_CALL * most_work
        self._limit = limit or math.inf
        self._alike = max(_LEAST_ALIKE, limit // _KINDS) if limit else math.inf
        self._usage: dict[str, _Usage] = collections.defaultdict(_Usage)
        self._recent: list[tuple[str, CallKind]] = []

    def is_full(self, name: str) -> bool:
        usage = self._usage[name]
        return usage.kinds.total() >= self._limit or usage.work >= self._most_work

    def charge(self, name: str, work: int) -> None:
        self._usage[name].work += work

    def has_room(self, name: str, kind: CallKind) -> bool:
        usage = self._usage[name]
        if not self.is_full(name):
            return usage.kinds[kind] < self._alike
        quota = min(self._limit, self._alike) if usage.work < self._most_work else 1
        return any(usage.settings[each] < quota for each in usage.cases_in(kind))

    def may_begin(self, name: str, kind: CallKind) -> bool:
        """For a call that was taken: the checks before it may have used up the work."""
        usage = self._usage[name]
        new = set(usage.cases_in(kind)) - usage.begun
        usage.begun |= new
        return bool(new) or usage.work < self._most_work

    def has_taken(self, name: str, kind: CallKind) -> bool:
        return self._usage[name].kinds[kind] > 0

    def take(self, name: str, kind: CallKind) -> bool:
        if has_room := self.has_room(name, kind):
            self._usage[name].add(kind, 1)
            self._recent.append((name, kind))
        return has_room

    def forget(self, name: str) -> None:
        self._usage.pop(name, None)
        self._recent = [each for each in self._recent if each[0] != name]

    def settle(self, refunded: set[str]) -> None:
        """Give these Functions back the calls that they took since the last time."""
        for name, kind in self._recent:
            if name in refunded:
                self._usage[name].add(kind, -1)
        for name in refunded:
            self._usage[name].work = 0
        self._recent.clear()


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)
