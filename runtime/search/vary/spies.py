"""Finds the values that an option can have, by watching what the code compares it with."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from gradlint.runtime.replay.arguments import Arguments
from gradlint.runtime.search.vary.trials import Trials

_UNKNOWN = {str: "?", int: 37, float: 0.37}
"""Values that match no case, so that the code goes on to compare them with every one."""


def compared_with(
    trials: Trials, given: Callable[[object], Arguments], value: str | float | None
) -> list[Any]:
    """`given` makes the arguments with another value of the option."""
    seen: list[Any] = []
    kind = str if value is None else type(value)
    if kind not in _UNKNOWN:
        return []
    for each in dict.fromkeys([value, _UNKNOWN[kind]]):
        if each is not None and (kind is str or each == value or not trials.coverage.loops):
            trials.run_once(given(_spy(each, seen)))
    keys = _keys_beside(trials, value) if isinstance(value, str) else ()
    return [each for each in (*seen, *keys) if type(each) in _UNKNOWN and each != _UNKNOWN[kind]]


def _spy(value: Any, seen: list[Any]) -> object:
    kind = type(value)

    def watching(name: str, beyond: int) -> Callable[[Any, Any], Any]:
        def compare(spy: Any, other: Any) -> Any:
            if not beyond:
                seen.append(other)
            elif type(other) in (int, float) and other:  # Zero bounds what is allowed.
                step = 1 if kind is int else abs(other) / 2
                seen.append(other + step if value <= other else other - step)
            elif type(other) in (int, float) and value < 0:  # Such as -1 for no window.
                seen.append(2)
            return getattr(value, name)(other)

        return compare

    methods: dict[str, Any] = {"__hash__": lambda spy: hash(value)}
    methods |= {name: watching(name, 0) for name in ("__eq__", "__ne__")}
    if kind is str:
        methods["lower"] = lambda spy: _spy(value.lower(), seen)
    else:
        methods |= {name: watching(name, 1) for name in ("__lt__", "__le__", "__gt__", "__ge__")}
    return type(kind.__name__, (kind,), methods)(value)


def _keys_beside(trials: Trials, value: str) -> Iterator[object]:
    """The other members of the sets and tables that hold it: a look-up compares nothing."""
    for each in trials.coverage.constants():
        if type(each) in (dict, set, frozenset, tuple) and value in _texts(each):
            yield from sorted(_texts(each))


def _texts(collection: Any) -> set[str]:
    return {each for each in collection if type(each) is str}
