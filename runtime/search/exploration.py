"""Decides which calls `--explore` varies: each Function once for its shapes and options."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

from gradlint.config.intent import Intent
from gradlint.core.options import TraceOptions
from gradlint.results.status import Status
from gradlint.runtime.evidence import Evidence, Verdict, not_asked
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.replay import relocation
from gradlint.runtime.replay.replay import UNRUNNABLE
from gradlint.runtime.search.vary import explorer
from gradlint.runtime.search.vary.budget import Budget
from gradlint.runtime.search.vary.native import runs_native_code
from gradlint.runtime.search.vary.trials import Trials
from gradlint.runtime.verify.verifier import Verifier


class Exploration:
    def __init__(self, options: TraceOptions, intents: Callable[[Callee], Intent]) -> None:
        self._options, self._intents = options, intents
        self._explored: set[object] = set()
        self._at_fault: set[object] = set()

    def wants(self, call: Call, verdict: Verdict) -> bool:
        callee = call.callee
        if not (self._options.explore and callee.is_custom) or callee.is_from_torch:
            return False
        is_done = _key(call) in self._explored or _function(call) in self._at_fault
        return not (is_done or verdict.status is Status.FAILED)

    def of(
        self, call: Call, verdict: Verdict, on_run: Callable[[], float], seconds: float
    ) -> list[Evidence]:
        """`seconds` is what is left of the trace's own budget."""
        if verdict.status is not Status.VERIFIED:
            return _not_explored("only a call that is verified is varied")
        if relocation.device_to_leave(call) is not None:
            return _not_explored("its device has no float64; explore it on the CPU or on CUDA")
        self._explored.add(_key(call))
        budget = Budget(explorer.SECONDS, on_run, seconds)
        judge = Verifier(self._intents, budget.on_run).verify
        with contextlib.suppress(*UNRUNNABLE):
            is_cautious = not self._options.may_crash and runs_native_code(call, on_run)
            evidence = explorer.explore(Trials(call, judge, budget), is_cautious=is_cautious)
            if any(each.fails for each in evidence):
                self._at_fault.add(_function(call))
            return evidence
        return _not_explored("it could not be run again")


def _not_explored(reason: str) -> list[Evidence]:
    return [dataclasses.replace(not_asked(reason), check=explorer.EXPLORE)]


def _function(call: Call) -> object:
    """Some programs make a new class for every call."""
    backward = getattr(call.callee.definition, "backward", None)
    return call.callee.name, getattr(backward, "__code__", None)


def _key(call: Call) -> object:
    *_, shapes, options = call.signature
    return _function(call), shapes, options
