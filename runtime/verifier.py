"""Takes one recorded call through replay, comparison and probes to a verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import torch

from gradlint.intent import Intent
from gradlint.results.status import Status
from gradlint.runtime.checks.direct import agrees_directly
from gradlint.runtime.checks.probes import Probes
from gradlint.runtime.checks.real_step import judge_real_step
from gradlint.runtime.checks.second_order import judge_second_order
from gradlint.runtime.codes import stale_state
from gradlint.runtime.explain import mismatch, stale
from gradlint.runtime.explain.surrogates import responds_at_all
from gradlint.runtime.numerics.step_search import (
    UNDECIDED,
    Agreement,
    Judgement,
    check_formula,
    judge_throughout,
)
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.watch import Flow
from gradlint.runtime.replay.interior import functions_inside
from gradlint.runtime.replay.precision import Irreproducible, replays_of
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.replay.sandbox import ReplayRefused, leaving_no_trace
from gradlint.runtime.verdict import Fault, Verdict

_LARGE_CALL = 1 << 17
_TRAINING_DRIFT = 2**-4


class Verifier:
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
                return stale.judge_recomputation(call, self._flow)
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
        """Small calls get the full check once for each line and shape: it costs them little."""
        call = self._call
        is_large = len(call.outputs) == 1 and call.size >= _LARGE_CALL
        is_routine = is_large or self._precedent is not None
        return call.callee.kind is Kind.BUILTIN and is_routine and not self._second_order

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
            judge_real_step(
                replay, self._flow, verdict, self._judge_formula, is_faithful=is_faithful
            )
        if probes is not None and is_first and not verdict.has_failed():
            latent = [probes.unused_outputs()]
            if call.callee.is_custom and not call.callee.is_from_torch:
                is_surrogate = verdict.status is Status.SURROGATE
                again = probes.second_backward(may_adapt=is_surrogate)
                latent += [probes.layouts(), probes.frozen_inputs(), again]
            verdict.add(next(itertools.chain(*latent), None))
        if (
            self._second_order
            and verdict.status is Status.VERIFIED
            and call.callee.kind is not Kind.REGION
        ):
            judge_second_order(replay, self._flow, self._intent, verdict)
        return verdict

    def _judge_formula(self, replay: Replay) -> Verdict:
        call, intent, precedent = self._call, self._intent, self._precedent
        if intent.surrogate:
            return Verdict(Status.SURROGATE, "a declared surrogate")
        if precedent is not None and precedent.status is Status.SURROGATE:
            return Verdict(Status.SURROGATE, precedent.reason)
        if call.callee.kind is Kind.REGION:
            return self._judge_region(replay)
        judgements = check_formula(replay, thorough=call.callee.is_custom and precedent is None)
        results = {judgement.result for judgement in judgements}
        if Agreement.DISAGREES in results:
            return mismatch.interpret(replay, judgements, intent)
        if undecided := [reason for result, reason in UNDECIDED.items() if result in results]:
            if replay.convention.excuse is not None:
                return Verdict(Status.SURROGATE, replay.convention.excuse)
            return Verdict(Status.INCONCLUSIVE, undecided[0])
        if results == {Agreement.BOTH_ZERO}:
            return self._judge_zeros(replay)
        if intent.scale is not None and _rules_out(judgements, intent.scale):
            fault = mismatch.broken_promise(call, judgements[0].indices[0], 1.0, intent.scale)
            return Verdict(Status.FAILED, faults=[fault])
        if call.callee.is_custom and precedent is None:
            return self._judge_once_trained(replay)
        return Verdict(Status.VERIFIED)

    def _judge_zeros(self, replay: Replay) -> Verdict:
        """Zero against zero proves something only if a perturbation can reach the output."""
        if self._call.callee.runs_foreign_code and not responds_at_all(replay):
            return Verdict(Status.INCONCLUSIVE, "no change to its inputs reaches its output")
        return Verdict(Status.VERIFIED)

    def _judge_once_trained(self, replay: Replay) -> Verdict:
        """A gain of all ones, or a bias of all zeros, hides a backward that forgets it."""
        uniform = {
            index: replay.direction(index, seed=11).abs().to(point.dtype)
            for index, point in replay.points.items()
            if self._call.inputs[index].is_parameter
            and (bool((point == 1).all()) or not point.any())
        }
        if not uniform or replay.precision is not torch.float64:
            return Verdict(Status.VERIFIED)
        trained = replay.at(replay.moved(uniform, _TRAINING_DRIFT))
        with contextlib.suppress(ReplayError):
            judgements = check_formula(trained, thorough=False)
            if any(judgement.result is Agreement.DISAGREES for judgement in judgements):
                verdict = mismatch.interpret(trained, judgements, self._intent)
                names = " and ".join(f"`{self._call.input_name(index)}`" for index in uniform)
                verdict.faults = [
                    dataclasses.replace(f, message=f"once training moves {names}, {f.message}")
                    for f in verdict.faults
                ]
                return verdict
        return Verdict(Status.VERIFIED)

    def _judge_region(self, replay: Replay) -> Verdict:
        result = judge_throughout(replay)
        if result is Agreement.AGREES:
            return Verdict(Status.VERIFIED)
        if result is Agreement.BOTH_ZERO:
            return self._judge_zeros(replay)
        reason = "it differs from finite differences as a whole, as any stop-gradient inside would"
        verdict = Verdict(Status.INCONCLUSIVE, reason, is_final=True)
        for inner in functions_inside(replay):
            flow = Flow(is_kept=True, is_altered=True)
            alone = Verifier(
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
        results = {judgement.result for judgement in check_formula(rewound, thorough=True)}
        if results - {Agreement.BOTH_ZERO} == {Agreement.AGREES}:
            fault = Fault(
                stale_state.RULE,
                "backward draws other random numbers than forward did; with forward's it is right",
                help="save the mask or noise in forward, or save the generator's state and "
                "restore it inside `torch.random.fork_rng()`",
            )
            return Verdict(Status.FAILED, faults=[fault])
        if self._intent.surrogate:
            return Verdict(Status.SURROGATE, "a declared surrogate")
        return Verdict(Status.INCONCLUSIVE, "its backward is random", is_final=True)


def _rules_out(judgements: Sequence[Judgement], scale: float) -> bool:
    """Whether these agreeing comparisons were fine enough to have seen the declared scale."""
    return any(o.comparison and o.comparison.resolution < abs(scale - 1) / 2 for o in judgements)
