"""Takes one recorded call through replay, comparison and probes to a verdict."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import torch

from gradlint.intent import Intent
from gradlint.launch.ledger import Status
from gradlint.runtime.codes import incorrect_second_derivative, latent_fault, stale_state
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.watch import Flow
from gradlint.runtime.verify import mismatch, stale
from gradlint.runtime.verify.closeness import distance, magnitude, rounding_tolerance
from gradlint.runtime.verify.direct import agrees_directly
from gradlint.runtime.verify.flow import FlowResult, Match, check_flow
from gradlint.runtime.verify.formula import (
    UNDECIDED,
    Outcome,
    Result,
    agrees_throughout,
    check_formula,
)
from gradlint.runtime.verify.interior import functions_inside
from gradlint.runtime.verify.precision import Irreproducible, replays_of
from gradlint.runtime.verify.probes import Probes
from gradlint.runtime.verify.replay import Replay, ReplayError
from gradlint.runtime.verify.sandbox import ReplayRefused, leaving_no_trace
from gradlint.runtime.verify.second_order import Backward
from gradlint.runtime.verify.surrogates import responds_at_all
from gradlint.runtime.verify.verdict import Fault, Verdict
from gradlint.runtime.verify.wording import percent

_LARGE_CALL = 1 << 17


class Checker:
    def __init__(
        self,
        call: Call,
        flow: Flow,
        intents: Callable[[Callee], Intent],
        on_run: Callable[[], float],
        *,
        precedent: Verdict | None,
        second_order: bool,
    ) -> None:
        """`precedent` is the verdict on an earlier call from the same line with the same shapes."""
        self._call, self._flow, self._on_run = call, flow, on_run
        self._intents, self._intent = intents, intents(call.callee)
        self._precedent, self._second_order = precedent, second_order

    def verdict(self) -> Verdict:
        call = self._call
        if call.obstacle is not None:
            return Verdict(Status.SKIPPED, call.obstacle)
        if self._intent.no_replay:
            return Verdict(Status.SKIPPED, "it is declared `no-replay`")
        try:
            if call.callee.kind is Kind.CHECKPOINT:
                return self._check_recomputation()
            with leaving_no_trace(call):
                if self._may_go_direct() and agrees_directly(
                    Replay(call, torch.float64, self._on_run), self._flow
                ):
                    return Verdict(Status.VERIFIED)
                return self._check_in_some_precision()
        except (ReplayRefused, ValuesLost) as reason:
            return Verdict(Status.SKIPPED, str(reason))
        except (MemoryError, torch.OutOfMemoryError):
            return Verdict(Status.SKIPPED, "too little memory to replay it")

    def _may_go_direct(self) -> bool:
        """Small calls get the full check once for each line and shape, since it costs them little."""
        call = self._call
        is_large = len(call.outputs) == 1 and call.size >= _LARGE_CALL
        is_routine = is_large or self._precedent is not None
        return call.callee.kind is Kind.BUILTIN and is_routine and not self._second_order

    def _check_recomputation(self) -> Verdict:
        call, recomputed = self._call, self._flow.recomputed or []
        tolerance = 4 * rounding_tolerance(call)
        for again in recomputed:
            alike = [o.value() for o in call.outputs if o.like.shape == again.shape]
            gap = min((distance(again, o) / (magnitude(o) or 1.0) for o in alike), default=1.0)
            if gap > tolerance:
                symptom = f"its output is off by {percent(gap)}"
                fault = stale.recomputation_fault(call, symptom, {"relative_gap": gap})
                return Verdict(Status.FAILED, faults=[fault])
        if not recomputed:
            return Verdict(Status.INCONCLUSIVE, "its recomputation was not seen")
        return Verdict(Status.VERIFIED)

    def _check_in_some_precision(self) -> Verdict:
        first: Verdict | None = None
        try:
            for replay, is_faithful in replays_of(self._call, self._on_run):
                try:
                    verdict = self._check(replay, is_faithful)
                except ReplayError as error:
                    verdict = Verdict(Status.INCONCLUSIVE, f"its replay raised {error.summary}")
                if verdict.status is not Status.INCONCLUSIVE or verdict.is_final:
                    return verdict
                first = first or verdict
        except (Irreproducible, ReplayError) as reason:
            first = first or Verdict(Status.INCONCLUSIVE, str(reason))
        assert first is not None
        return first

    def _check(self, replay: Replay, is_faithful: bool) -> Verdict:
        call, is_first = self._call, self._precedent is None
        is_op = call.callee.kind is Kind.BUILTIN
        wants_probes = call.callee.is_custom or (is_op and is_first and len(call.outputs) > 1)
        probes = Probes(replay) if wants_probes else None
        if probes is not None and call.callee.is_custom and probes.backward_is_random():
            return self._judge_random_backward(replay)
        verdict = self._judge_formula(replay)
        if verdict.has_failed():
            return verdict
        if probes is not None and is_first and call.callee.is_custom:
            for fault in probes.writes():
                verdict.add(fault)
        if not verdict.has_failed():
            self._judge_flow(
                replay, check_flow(replay, self._flow, is_faithful=is_faithful), verdict
            )
        if probes is not None and is_first and not verdict.has_failed():
            latent = [probes.unused_outputs()]
            if call.callee.is_custom and not call.callee.is_from_torch:
                latent += [probes.layouts(), probes.frozen_inputs(), probes.second_backward()]
            verdict.add(next(itertools.chain(*latent), None))
        if (
            self._second_order
            and verdict.status is Status.VERIFIED
            and call.callee.kind is not Kind.REGION
        ):
            self._judge_second_order(replay, verdict)
        return verdict

    def _judge_formula(self, replay: Replay) -> Verdict:
        call, intent, precedent = self._call, self._intent, self._precedent
        if intent.surrogate:
            return Verdict(Status.SURROGATE, "a declared surrogate")
        if precedent is not None and precedent.status is Status.SURROGATE:
            return Verdict(Status.SURROGATE, precedent.reason)
        if call.callee.kind is Kind.REGION:
            return self._judge_region(replay)
        outcomes = check_formula(replay, thorough=call.callee.is_custom and precedent is None)
        results = {outcome.result for outcome in outcomes}
        if Result.DISAGREES in results:
            return mismatch.interpret(replay, outcomes, intent)
        if undecided := [reason for result, reason in UNDECIDED.items() if result in results]:
            if replay.convention.excuse is not None:
                return Verdict(Status.SURROGATE, replay.convention.excuse)
            return Verdict(Status.INCONCLUSIVE, undecided[0])
        if results == {Result.BOTH_ZERO}:
            if call.callee.runs_foreign_code and not responds_at_all(replay):
                return Verdict(Status.INCONCLUSIVE, "no change to its inputs reaches its output")
        elif intent.scale is not None and _rules_out(outcomes, intent.scale):
            fault = mismatch.broken_promise(call, outcomes[0].indices[0], 1.0, intent.scale)
            return Verdict(Status.FAILED, faults=[fault])
        return Verdict(Status.VERIFIED)

    def _judge_region(self, replay: Replay) -> Verdict:
        if agrees_throughout(replay):
            return Verdict(Status.VERIFIED)
        reason = "it differs from finite differences as a whole, as any stop-gradient inside would"
        verdict = Verdict(Status.INCONCLUSIVE, reason, is_final=True)
        for inner in functions_inside(replay):
            flow = Flow(is_kept=True, is_altered=True)
            alone = Checker(
                inner, flow, self._intents, self._on_run, precedent=None, second_order=False
            ).verdict()
            if alone.status is Status.SURROGATE and not verdict.has_failed():
                verdict.status, verdict.reason = Status.SURROGATE, alone.reason
            for fault in alone.faults:
                called = ((self._call.site.line, f"applied inside {self._call.callee.name}"),)
                verdict.add(
                    dataclasses.replace(
                        fault, culprit=inner.callee, related=called, input_index=None
                    )
                )
        return verdict

    def _judge_random_backward(self, replay: Replay) -> Verdict:
        """A random backward is an estimator, unless it only lacks its forward's random state."""
        rewound = replay.at({})
        rewound.rewinds_random = True
        results = {outcome.result for outcome in check_formula(rewound, thorough=True)}
        if results - {Result.BOTH_ZERO} == {Result.AGREES}:
            fault = Fault(
                stale_state.RULE,
                "backward draws other random numbers than forward did; with forward's it is right",
                help="Save the mask or noise in forward, or save the generator's state and "
                "restore it inside `torch.random.fork_rng()`.",
            )
            return Verdict(Status.FAILED, faults=[fault])
        if self._intent.surrogate:
            return Verdict(Status.SURROGATE, "a declared surrogate")
        return Verdict(Status.INCONCLUSIVE, "its backward is random", is_final=True)

    def _judge_flow(self, replay: Replay, result: FlowResult, verdict: Verdict) -> None:
        call = self._call
        if result.match is Match.NOT_FINITE:
            verdict.saw_real_gradient = False
        elif result.match is Match.STALE:
            is_surrogate = verdict.status is Status.SURROGATE
            verdict.add(stale.cause_of(call, result, is_surrogate=is_surrogate))
            verdict.doubt("the real step's gradient differs from the replay's, for no known cause")
        elif result.match is Match.LAYOUT:
            name = call.input_name(result.index)
            strides = [list(snapshot.like.stride()) for snapshot in self._flow.incoming.values()]
            message = (
                f"backward misreads a strided incoming gradient: the gradient of `{name}` was off "
                f"by {percent(result.relative_gap)}"
            )
            evidence = {"input": name, "relative_gap": result.relative_gap, "strides": strides}
            verdict.add(Fault(latent_fault.RULE, message, evidence, input_index=result.index))
        elif result.match is Match.PRECISION and verdict.status is Status.VERIFIED:
            self._judge_narrow_kernel(result, verdict)

    def _judge_narrow_kernel(self, result: FlowResult, verdict: Verdict) -> None:
        """The real dtype gives another gradient than float64. Is that more than its rounding?"""
        if result.relative_gap <= max(2e-3, 3 * rounding_tolerance(self._call)):
            return
        exact = self._judge_formula(Replay(self._call, None, self._on_run))
        # Where the true gradient cancels to nothing, rounding is all that is left of it.
        is_dust = any(fault.evidence.get("pattern") == "spurious" for fault in exact.faults)
        if exact.has_failed() and not is_dust and result.relative_gap > 0.05:
            for fault in exact.faults:
                verdict.add(fault)
        elif exact.status is not Status.VERIFIED:
            verdict.doubt("its formula is right, but rounding dominated the real gradient")

    def _judge_second_order(self, replay: Replay, verdict: Verdict) -> None:
        verdict.second_order = Status.INCONCLUSIVE
        try:
            backward = Backward(replay, with_incoming=True)
            if is_once := backward.refuses_differentiation():
                if not self._flow.creates_graph:
                    return
                backward = Backward(replay, with_incoming=False)
            outcomes = check_formula(backward, thorough=self._call.callee.is_custom)
            wrong = [
                outcome
                for outcome in outcomes
                if outcome.result is Result.DISAGREES
                and not mismatch.is_approximate(self._call, outcome, self._intent)
            ]
        except ReplayError:
            return
        if wrong:
            verdict.second_order = Status.FAILED
            verdict.add(self._second_order_fault(wrong[0], is_once))
        elif not any(outcome.result in UNDECIDED for outcome in outcomes):
            verdict.second_order = Status.VERIFIED

    def _second_order_fault(self, outcome: Outcome, is_once: bool) -> Fault:
        comparison, (index,) = outcome.comparison, outcome.indices
        assert comparison is not None
        name = f"`{self._call.input_name(index)}`" if index >= 0 else "the incoming gradient"
        gap = comparison.relative_gap
        problem = f"is off by {percent(gap)}" if any(comparison.claimed) else "is dropped"
        message = f"the second derivative with respect to {name} {problem}"
        if is_once:
            message += ": backward is `once_differentiable`, yet runs under `create_graph=True`"
        if self._call.callee.is_from_torch:
            message += f" in PyTorch's `{self._call.callee.name}` (torch {torch.__version__})"
        evidence = {"input": name.strip("`"), "relative_gap": gap}
        return Fault(incorrect_second_derivative.RULE, message, evidence)


def _rules_out(outcomes: Sequence[Outcome], scale: float) -> bool:
    """Whether these agreeing comparisons were fine enough to have seen the declared scale."""
    return any(o.comparison and o.comparison.resolution < abs(scale - 1) / 2 for o in outcomes)
