"""Decides which calls are replayed."""

from __future__ import annotations

import fnmatch

from gradlint.launch.options import TraceOptions
from gradlint.results.undecided import PASSED_OVER
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Kind

Key = tuple[object, ...]


def key_of(call: Call, creates_graph: bool) -> Key:
    return (call.signature, creates_graph)


class ReplaySelection:
    def __init__(self, options: TraceOptions) -> None:
        self._options = options
        self.matches = dict.fromkeys(options.only, False)
        """Whether each pattern of `--only` has matched a call."""
        self._settled: set[Key] = set()
        """Lines and shapes that an earlier step has dealt with."""
        self._settling: set[Key] = set()
        self._sampled: set[Key] = set()

    def wants(self, call: Call, creates_graph: bool) -> bool:
        """Asked during backward, which reaches a recurrence's last and liveliest calls first."""
        if not self._is_included(call):
            return False
        key = key_of(call, creates_graph)
        if (
            key in self._settled
            and not call.callee.is_custom
            and call.callee.kind is not Kind.CHECKPOINT
        ):
            return False
        if self._options.quick and key in self._sampled:
            return False
        self._sampled.add(key)
        return True

    def why_not(self, call: Call) -> str:
        if not self._is_included(call):
            return "left out by `--only`; add a pattern that matches it, or drop the option"
        return PASSED_OVER

    def is_repeat(self, call: Call, creates_graph: bool) -> bool:
        return call.was_counted or key_of(call, creates_graph) in self._settled

    def settle(self, call: Call, creates_graph: bool) -> None:
        self._settling.add(key_of(call, creates_graph))

    def end_step(self) -> None:
        self._settled |= self._settling
        self._settling.clear()
        self._sampled.clear()

    def _is_included(self, call: Call) -> bool:
        matching = [pattern for pattern in self._options.only if _matches(pattern, call)]
        self.matches.update(dict.fromkeys(matching, True))
        return bool(matching) or not self._options.only


def _matches(pattern: str, call: Call) -> bool:
    """`custom`, the name of an op or Function, or a module path with all that is below it."""
    callee, module = call.callee, call.site.module
    if pattern == "custom":
        return callee.is_custom and not callee.is_from_torch
    names = (callee.name, callee.short_name, callee.short_name.strip("_"))
    paths = (module, module.partition(".")[2])
    return any(fnmatch.fnmatchcase(name, pattern) for name in names) or any(
        fnmatch.fnmatchcase(path, form) for path in paths for form in (pattern, f"{pattern}.*")
    )
