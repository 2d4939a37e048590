"""Remembers numerical work between checks, for a process that sees the same formulas again.

A key spells out all that its result depends on, so no edit to any file can make an entry stale.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from gradlint.static.terms import Term

T = TypeVar("T")


class Memo:
    """Keeps the most recently used results. Without a `capacity`, it keeps none."""

    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        self._results: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    def recall(self, make_key: Callable[[], Hashable], compute: Callable[[], T]) -> T:
        if not self.capacity:
            return compute()
        key = make_key()
        result: T = self._results.pop(key) if key in self._results else compute()
        self._results[key] = result
        if len(self._results) > self.capacity:
            self._results.popitem(last=False)
        return result


VERDICTS = Memo(capacity=64)
"""Spares judging again what an edit did not touch."""
DERIVATIVES = Memo()
"""Spares differentiating a forward again when only its backward was edited."""


def spelling(*groups: Iterable[Term]) -> str:
    """Equal for terms of the same structure, whichever table made them."""
    numbers: dict[Term, int] = {}
    rows: list[object] = []

    def number(term: Term) -> int:
        if term not in numbers:
            rows.append((term.op, term.data, [number(arg) for arg in term.args]))
            numbers[term] = len(rows)
        return numbers[term]

    return repr(([[number(term) for term in group] for group in groups], rows))
