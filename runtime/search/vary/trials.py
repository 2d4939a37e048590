"""Runs a call on other arguments, and says what came of it, within a budget."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from gradlint.results.status import Status
from gradlint.runtime.codes import RuntimeRule, backward_raises, domain_not_met, non_finite_gradient
from gradlint.runtime.evidence import Fault, Verdict, failed, undecided
from gradlint.runtime.numerics.closeness import is_finite
from gradlint.runtime.numerics.vectors import random_vector, unflatten
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay.arguments import Arguments, call_with
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.replay import UNRUNNABLE, Replay, ReplayError
from gradlint.runtime.search.vary.budget import Budget
from gradlint.runtime.sites import lines_of
from gradlint.runtime.verify.checks.rule_faults import is_refusal

Judge = Callable[[Call], Verdict]


@dataclass(frozen=True)
class VariantTrial:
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
    def __init__(self, call: Call, judge: Judge, budget: Budget) -> None:
        self.call, self.budget, self._judge = call, budget, judge
        self.real = Arguments.of(call)

    def forward(self, arguments: Arguments | None) -> Call | None:
        """None if forward refuses them, or makes no numbers of them."""
        if arguments is None:
            return None
        with contextlib.suppress(*UNRUNNABLE):
            call = call_with(self.call, arguments, self.budget.on_run)
            is_usable = _is_finite(call) or not _is_finite(self.call)
            return call if call.outputs and call.differentiable and is_usable else None
        return None

    def accepts(self, arguments: Arguments | None) -> bool:
        return self.budget.has_time and self.forward(arguments) is not None

    def run(self, arguments: Arguments | None) -> VariantTrial | None:
        """None if they are refused: by forward, by a declared domain, or expressly by backward."""
        if (call := self.forward(arguments)) is None:
            return None
        try:
            with leaving_no_trace(call):
                replay = Replay(call, None, self.budget.on_run)
                run = replay.run()
                size, device = sum(replay.output_sizes()), run.outputs[0].device
                gradients = run.vjp(unflatten(random_vector(size, device, seed=42), run.outputs))
        except ReplayError as error:
            fault = _raised(error)
            return None if fault is None else VariantTrial(call, Verdict.of(failed(fault)))
        except UNRUNNABLE:
            return None
        if not all(map(is_finite, gradients.values())):
            return VariantTrial(call, Verdict.of(undecided(non_finite_gradient.RULE.name)))
        verdict = self._judge(call)
        is_outside = any(fault.rule is domain_not_met.RULE for fault in verdict.faults)
        return None if is_outside else VariantTrial(call, verdict)

    def holds(self, arguments: Arguments | None) -> bool:
        trial = self.run(arguments)
        return trial is not None and trial.holds


def _is_finite(call: Call) -> bool:
    return all(is_finite(output.value()) for output in call.outputs)


def _raised(error: ReplayError) -> Fault | None:
    cause = error.__cause__
    if cause is None or isinstance(cause, (ReplayRefused, AssertionError)) or is_refusal(error):
        return None
    lines = lines_of(cause)
    message, evidence = f"backward raises {error.summary}", {"exception": error.summary}
    return Fault(backward_raises.RULE, message, evidence, line=lines[0] if lines else None)
