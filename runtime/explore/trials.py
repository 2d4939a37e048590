"""Runs a call on other arguments, and says what came of it, within a budget."""

from __future__ import annotations

import contextlib
import linecache
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gradlint.results.status import Status
from gradlint.runtime.codes import RuntimeRule, backward_raises, non_finite_gradient
from gradlint.runtime.numerics.closeness import is_finite
from gradlint.runtime.numerics.vectors import random_vector, unflatten
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.obstacles import ReplayRefused
from gradlint.runtime.replay.arguments import Arguments, call_with
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.sites import lines_of
from gradlint.runtime.verdict import Fault, Verdict, failed, undecided

Judge = Callable[[Call], Verdict]
UNRUNNABLE = (ReplayError, ReplayRefused, ValuesLost, MemoryError, torch.OutOfMemoryError)


@dataclass(frozen=True)
class Trial:
    call: Call
    verdict: Verdict

    @property
    def holds(self) -> bool:
        """Hazards aside, which the real call answers for."""
        evidence = [each for each in self.verdict.evidence if each.is_decisive or not each.fails]
        return Verdict(evidence).status is Status.VERIFIED

    @property
    def fault(self) -> Fault | None:
        return next((each.fault for each in self.verdict.evidence if each.is_decisive), None)

    @property
    def rule(self) -> RuntimeRule | None:
        return self.fault.rule if self.fault else None


class Trials:
    def __init__(self, call: Call, judge: Judge, on_run: Callable[[], float]) -> None:
        self.call, self.on_run, self._judge = call, on_run, judge
        self.real = Arguments.of(call)
        self._deadline = self._latest = float("inf")

    def allow(self, seconds: float, latest: float = float("inf")) -> None:
        """`seconds` are this thread's own, so that a busy machine finds what an idle one does."""
        self._deadline, self._latest = time.thread_time() + seconds, latest

    @property
    def has_time(self) -> bool:
        return time.thread_time() < self._deadline and time.monotonic() < self._latest

    def forward(self, arguments: Arguments | None) -> Call | None:
        """None if forward refuses them, or makes no numbers of them."""
        if arguments is None:
            return None
        with contextlib.suppress(*UNRUNNABLE):
            call = call_with(self.call, arguments, self.on_run)
            is_usable = _is_finite(call) or not _is_finite(self.call)
            return call if call.outputs and call.differentiable and is_usable else None
        return None

    def accepts(self, arguments: Arguments | None) -> bool:
        return self.has_time and self.forward(arguments) is not None

    def run(self, arguments: Arguments | None) -> Trial | None:
        """None if they are refused, by forward or in so many words by backward."""
        if (call := self.forward(arguments)) is None:
            return None
        try:
            with leaving_no_trace(call):
                replay = Replay(call, None, self.on_run)
                run = replay.run()
                size, device = sum(replay.output_sizes()), run.outputs[0].device
                gradients = run.vjp(unflatten(random_vector(size, device, seed=42), run.outputs))
        except ReplayError as error:
            fault = _raised(error)
            return None if fault is None else Trial(call, Verdict.of(failed(fault)))
        except UNRUNNABLE:
            return None
        if not all(map(is_finite, gradients.values())):
            return Trial(call, Verdict.of(undecided(non_finite_gradient.RULE.name)))
        return Trial(call, self._judge(call))

    def holds(self, arguments: Arguments | None) -> bool:
        trial = self.run(arguments)
        return trial is not None and trial.holds


def _is_finite(call: Call) -> bool:
    return all(is_finite(output.value()) for output in call.outputs)


def _raised(error: ReplayError) -> Fault | None:
    cause = error.__cause__
    if cause is None or isinstance(cause, (ReplayRefused, AssertionError, NotImplementedError)):
        return None
    lines = lines_of(cause)
    if lines and linecache.getline(lines[-1].path, lines[-1].number).lstrip().startswith("raise"):
        return None
    message, evidence = f"backward raises {error.summary}", {"exception": error.summary}
    return Fault(backward_raises.RULE, message, evidence, line=lines[0] if lines else None)
