"""Decides which calls are varied, and how far: each Function once for its shapes and options."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

from gradlint.config.intent import Intent
from gradlint.core.findings import Severity
from gradlint.core.options import TraceOptions
from gradlint.results.evidence import EXPLORE, FORMULA, Answer
from gradlint.results.status import Status
from gradlint.runtime.evidence import Evidence, Verdict, not_asked
from gradlint.runtime.explain.mismatch import APPROXIMATION
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.replay import relocation
from gradlint.runtime.replay.replay import UNRUNNABLE
from gradlint.runtime.search.vary import explorer
from gradlint.runtime.search.vary.budget import Budget
from gradlint.runtime.search.vary.explorer import Explorer, Reach
from gradlint.runtime.search.vary.native import runs_native_code
from gradlint.runtime.search.vary.trials import Judge, Trials
from gradlint.runtime.source.definitions import is_installed
from gradlint.runtime.verify.verifier import Verifier

_FINE = 1e-4
"""A formula that was resolved this finely ran in float64, where one projection shows any fault."""


class Exploration:
    def __init__(self, options: TraceOptions, intents: Callable[[Callee], Intent]) -> None:
        self._options, self._intents = options, intents
        self._explored: set[object] = set()
        self._at_fault: set[object] = set()

    def wants(self, call: Call, verdict: Verdict) -> bool:
        if not (call.callee.is_third_party and self._options.varies_calls):
            return False
        is_done = _key(call) in self._explored or _function(call) in self._at_fault
        is_eligible = self._options.explore or _is_nearly_right(verdict)
        return is_eligible and not (is_done or verdict.status is Status.FAILED)

    def of(
        self, call: Call, verdict: Verdict, on_run: Callable[[], float], seconds: float
    ) -> list[Evidence]:
        """`seconds` is what is left of the trace's own budget."""
        if not _is_nearly_right(verdict):
            return _not_explored("only a call that is verified is varied")
        if relocation.device_to_leave(call) is not None:
            return _not_explored("its device has no float64; explore it on the CPU or on CUDA")
        self._explored.add(_key(call))
        budget = Budget(explorer.SECONDS, on_run, seconds)
        with contextlib.suppress(*UNRUNNABLE):
            trials = Trials(call, self._judge(verdict, budget), budget)
            has_gap = verdict.status is Status.SURROGATE
            evidence = Explorer(trials, self._reach(call, on_run)).explore(has_gap=has_gap)
            if any(each.fails for each in evidence):
                self._at_fault.add(_function(call))
            is_spared = self._options.spares_packages and not self._options.explore
            return (
                list(map(_as_note, evidence))
                if is_spared and is_installed(call.callee)
                else evidence
            )
        return _not_explored("it could not be run again")

    def _reach(self, call: Call, on_run: Callable[[], float]) -> Reach:
        if not self._options.explore:
            return Reach.NEARBY
        is_safe = self._options.may_crash or not runs_native_code(call, on_run)
        return Reach.EVERYTHING if is_safe else Reach.SAME_MEMORY

    def _judge(self, real: Verdict, budget: Budget) -> Judge:
        verify = Verifier(self._intents, budget.on_run).verify
        is_fine = all(0 < (each.resolution or 0) < _FINE for each in real.on(FORMULA))

        def judge(call: Call) -> Verdict:
            """Briefly, as for a later step's call, and in full only if that does not hold."""
            brief = verify(call, previous_verdict=real) if is_fine else None
            return brief if brief and brief.status is Status.VERIFIED else verify(call)

        return judge


def _is_nearly_right(verdict: Verdict) -> bool:
    """A small gap may be a wrong term that is still small, so it is followed up."""
    excuses = [each for each in verdict.evidence if each.answer is Answer.EXCUSED]
    is_approximate = all(e.reason == APPROXIMATION and not e.is_declared for e in excuses)
    return verdict.status is Status.VERIFIED or (
        verdict.status is Status.SURROGATE and is_approximate
    )


def _as_note(evidence: Evidence) -> Evidence:
    fault = evidence.fault and dataclasses.replace(evidence.fault, severity=Severity.NOTE)
    return dataclasses.replace(evidence, fault=fault)


def _not_explored(reason: str) -> list[Evidence]:
    return [dataclasses.replace(not_asked(reason), check=EXPLORE)]


def _function(call: Call) -> object:
    """Some programs make a new class for every call."""
    backward = getattr(call.callee.definition, "backward", None)
    return call.callee.name, getattr(backward, "__code__", None)


def _key(call: Call) -> object:
    *_, shapes, options = call.signature
    return _function(call), shapes, options
