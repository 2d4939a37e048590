"""Adds to a verdict on the formula what the gradient that really flowed has shown."""

from __future__ import annotations

from collections.abc import Callable

from gradlint.results.status import Status
from gradlint.runtime.checks.flow import FlowResult, Match, check_flow
from gradlint.runtime.codes import latent_fault
from gradlint.runtime.explain import stale
from gradlint.runtime.explain.wording import percent
from gradlint.runtime.numerics.closeness import rounding_tolerance
from gradlint.runtime.record.watch import Flow
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.verdict import Fault, Verdict


def judge_real_step(
    replay: Replay,
    flow: Flow,
    verdict: Verdict,
    judge_formula: Callable[[Replay], Verdict],
    *,
    is_faithful: bool,
) -> None:
    call, result = replay.call, check_flow(replay, flow, is_faithful=is_faithful)
    if result.match is Match.NOT_FINITE:
        verdict.saw_real_gradient = False
    elif result.match is Match.STALE:
        is_surrogate = verdict.status is Status.SURROGATE
        verdict.add(
            stale.cause_of(call, result.index, result.relative_gap, is_surrogate=is_surrogate)
        )
        verdict.doubt("the real step's gradient differs from the replay's, for no known cause")
    elif result.match is Match.LAYOUT:
        name = call.input_name(result.index)
        strides = [list(snapshot.like.stride()) for snapshot in flow.incoming.values()]
        message = (
            f"backward misreads a strided incoming gradient: the gradient of `{name}` was off "
            f"by {percent(result.relative_gap)}"
        )
        evidence = {"input": name, "relative_gap": result.relative_gap, "strides": strides}
        verdict.add(Fault(latent_fault.RULE, message, evidence, input_index=result.index))
    elif result.match is Match.PRECISION and verdict.status is Status.VERIFIED:
        _judge_narrow_kernel(replay, result, verdict, judge_formula)


def _judge_narrow_kernel(
    replay: Replay, result: FlowResult, verdict: Verdict, judge_formula: Callable[[Replay], Verdict]
) -> None:
    """The real dtype gives another gradient than float64. Is that more than its rounding?"""
    if result.relative_gap <= max(2e-3, 3 * rounding_tolerance(replay.call)):
        return
    exact = judge_formula(Replay(replay.call, None, replay.on_run))
    # Where the true gradient cancels to nothing, rounding is all that is left of it.
    is_dust = any(fault.evidence.get("pattern") == "spurious" for fault in exact.faults)
    if exact.has_failed() and not is_dust and result.relative_gap > 0.05:
        for fault in exact.faults:
            verdict.add(fault)
    elif exact.status is not Status.VERIFIED:
        verdict.doubt("its formula is right, but rounding dominated the real gradient")
