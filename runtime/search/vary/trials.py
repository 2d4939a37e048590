"""Runs a call on other arguments, and says what came of it, within a budget."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from gradlint.results.status import Status
from gradlint.runtime.codes import RuntimeRule, backward_raises, domain_not_met, non_finite_gradient
from gradlint.runtime.evidence import Fault, Verdict, failed, undecided
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, is_finite, magnitude
from gradlint.runtime.numerics.vectors import random_vector, unflatten
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay.arguments import Arguments, call_with
from gradlint.runtime.replay.coverage import Coverage, CoverageMeter
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.replay import UNRUNNABLE, Replay, ReplayError
from gradlint.runtime.replay.rounding import rounding_tolerance
from gradlint.runtime.search.vary.budget import Budget
from gradlint.runtime.sites import lines_of
from gradlint.runtime.verify.checks.rule_faults import is_refusal

Judge = Callable[[Call], Verdict]


@dataclass(frozen=True)
class VariantTrial:
    call: Call
    verdict: Verdict | None
    """None until it has been judged, unless one plain run has settled it."""
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def holds(self) -> bool:
        """Hazards aside, which the real call answers for."""
        evidence = self.verdict.evidence if self.verdict else ()
        return (
            Verdict([e for e in evidence if e.is_decisive or not e.fails]).status is Status.VERIFIED
        )

    @property
    def fault(self) -> Fault | None:
        evidence = self.verdict.evidence if self.verdict else ()
        return next((each.fault for each in evidence if each.is_decisive), None)

    @property
    def rule(self) -> RuntimeRule | None:
        return self.fault.rule if self.fault else None


class Trials:
    def __init__(self, call: Call, judge: Judge, budget: Budget) -> None:
        self.call, self.budget, self._judge = call, budget, judge
        self.real = Arguments.of(call)

    def around(self, trial: VariantTrial) -> Trials:
        """For variants of a variant."""
        trials = Trials(trial.call, self._judge, self.budget)
        trials.coverage = trial.coverage
        return trials

    @functools.cached_property
    def coverage(self) -> Coverage:
        trial = self._run_plainly(self.call)
        return trial.coverage if trial else Coverage()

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

    def run_once(self, arguments: Arguments | None) -> VariantTrial | None:
        """One forward and backward. None if forward refuses them, or backward does expressly."""
        call = self.forward(arguments)
        return None if call is None else self._run_plainly(call)

    def judged(self, trial: VariantTrial | None) -> VariantTrial | None:
        """None if its inputs lie outside a declared domain."""
        if trial is None or trial.verdict is not None:
            return trial
        verdict = self._judge(trial.call)
        is_outside = any(fault.rule is domain_not_met.RULE for fault in verdict.faults)
        return None if is_outside else VariantTrial(trial.call, verdict, trial.coverage)

    def run(self, arguments: Arguments | None) -> VariantTrial | None:
        return self.judged(self.run_once(arguments))

    def holds(self, arguments: Arguments | None) -> bool:
        trial = self.run(arguments)
        return trial is not None and trial.holds

    def _run_plainly(self, call: Call) -> VariantTrial | None:
        meter = CoverageMeter(str(getattr(call.callee.definition, "__module__", "")))
        try:
            with leaving_no_trace(call):
                replay = Replay(call, None, self.budget.on_run)
                replay.meter = meter
                run = replay.run()
                size, device = sum(replay.output_sizes()), run.outputs[0].device
                gradients = run.vjp(unflatten(random_vector(size, device, seed=42), run.outputs))
        except ReplayError as error:
            if (fault := _raised(error)) is None:
                return None
            return VariantTrial(call, Verdict.of(failed(fault)), meter.coverage)
        except UNRUNNABLE:
            return None
        if all(map(is_finite, gradients.values())):
            return VariantTrial(call, None, meter.coverage)
        verdict = Verdict.of(undecided(non_finite_gradient.RULE.name))
        return VariantTrial(call, verdict, meter.coverage)


def have_same_outputs(first: Call, second: Call) -> bool:
    tolerance = tolerances.BETWEEN_RUNS * rounding_tolerance(first)
    return len(first.outputs) == len(second.outputs) and all(
        one.like.shape == other.like.shape
        and distance(one.value(), other.value()) <= tolerance * magnitude(one.value())
        for one, other in zip(first.outputs, second.outputs, strict=True)
    )


def _is_finite(call: Call) -> bool:
    return all(is_finite(output.value()) for output in call.outputs)


def _raised(error: ReplayError) -> Fault | None:
    cause = error.__cause__
    if cause is None or isinstance(cause, (ReplayRefused, AssertionError)) or is_refusal(error):
        return None
    lines = lines_of(cause)
    message, evidence = f"backward raises {error.summary}", {"exception": error.summary}
    return Fault(backward_raises.RULE, message, evidence, line=lines[0] if lines else None)
