"""Decides which calls are replayed."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable

from gradlint.core.options import TraceOptions
from gradlint.results.undecided import PASSED_OVER
from gradlint.runtime.record.call import Call, CallKind
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay.sandbox import Sandbox
from gradlint.runtime.sites import Site
from gradlint.runtime.source.declarations import qualified_names
from gradlint.runtime.verify.cap import CallCap

Key = tuple[object, ...]
LEFT_OUT = "left out by `--only`; add a pattern that matches it, or drop the option"
OUT_OF_TIME = "the time budget was spent; raise it to check more"
_TOO_COSTLY = "its check was too long for the default cap; give `--gradlint-max-calls` a number"
PAST_CAP = "enough of its calls have been checked"


def name_of(callee: Callee) -> str:
    return qualified_names(callee)[0]


def key_of(call: Call, creates_graph: bool) -> Key:
    return (call.signature, creates_graph)


class ReplaySelection:
    def __init__(self, options: TraceOptions, cap: CallCap) -> None:
        self._options, self._cap = options, cap
        self.is_out_of_time = False
        self.capped: set[Call] = set()
        """The calls of this step that came past the cap."""
        self.matches = dict.fromkeys(options.only, False)
        """Whether each pattern of `--only` has matched a call."""
        self._settled: set[Key] = set()
        """Lines and shapes that an earlier step has dealt with."""
        self._settling: set[Key] = set()
        self._sampled: set[Key] = set()

    def wants(self, call: Call, creates_graph: bool) -> bool:
        """Asked during backward, which reaches a recurrence's last and liveliest calls first."""
        if not self.includes(call.callee, call.site):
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
        if call.callee.is_third_party and not self._cap.take(name_of(call.callee), call.kind):
            self.capped.add(call)
            return False
        self._sampled.add(key)
        return True

    def still_wants(self, call: Call) -> bool:
        """Asked before the replay, since those of the same step may have exhausted the cap."""
        if call.callee.is_third_party and not self._cap.may_begin(name_of(call.callee), call.kind):
            self.capped.add(call)
        return call not in self.capped

    def limited(self, call: Call, on_run: Callable[[], float]) -> Callable[[], float]:
        """`on_run`, which also ends a check that costs more than the cap allows one call."""
        end = Sandbox.work + self._cap.most_work_of_a_call

        def on_limited_run() -> float:
            if Sandbox.work > end:
                raise ReplayRefused(_TOO_COSTLY)
            return on_run()

        return on_limited_run if call.callee.is_third_party else on_run

    def charge(self, call: Call, work: int) -> None:
        if call.callee.is_third_party:
            self._cap.charge(name_of(call.callee), work)

    def reason_to_pass_over(self, callee: Callee, kind: Callable[[], CallKind]) -> str | None:
        """Asked before a custom call runs, so that one which will not be checked costs little."""
        name = name_of(callee)
        if not self._cap.has_room(name, known := kind()):
            return PAST_CAP
        if self.is_out_of_time:
            return PAST_CAP if self._cap.has_taken(name, known) else OUT_OF_TIME
        return None

    def why_not(self, call: Call) -> str:
        if not self.includes(call.callee, call.site):
            return LEFT_OUT
        return PASSED_OVER

    def is_repeat(self, call: Call, creates_graph: bool) -> bool:
        return call.was_counted or key_of(call, creates_graph) in self._settled

    def settle(self, call: Call, creates_graph: bool) -> None:
        self._settling.add(key_of(call, creates_graph))

    def takes_order(self, call: Call, order: int) -> bool:
        """Whether no earlier step has had this higher derivative of such a call."""
        self._settling.add(key := (call.signature, "order", order))
        return key not in self._settled

    def end_step(self) -> None:
        self._settled |= self._settling
        self._settling.clear()
        self._sampled.clear()
        self.capped.clear()

    def includes(self, callee: Callee, site: Site) -> bool:
        matching = [
            pattern
            for pattern in self._options.only
            if any(_matches(pattern, each, site.module) for each in (callee, *callee.applies))
        ]
        self.matches.update(dict.fromkeys(matching, True))
        return bool(matching) or not self._options.only


def _matches(pattern: str, callee: Callee, module: str) -> bool:
    """`custom`, the name of an op or Function, or a module path with all that is below it."""
    if pattern == "custom":
        return callee.is_third_party
    names = (callee.name, callee.name.rpartition(".")[2], callee.short_name, callee.bare_name)
    paths = (module, module.partition(".")[2])
    return any(fnmatch.fnmatchcase(name, pattern) for name in names) or any(
        fnmatch.fnmatchcase(path, form) for path in paths for form in (pattern, f"{pattern}.*")
    )
