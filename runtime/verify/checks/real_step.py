"""Did the real step get the gradient that a clean replay gives?"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from gradlint.results.status import Status
from gradlint.runtime.codes import latent_fault
from gradlint.runtime.evidence import (
    REAL_STEP,
    Evidence,
    Fault,
    excused,
    failed,
    held,
    not_asked,
    status_of,
    undecided,
)
from gradlint.runtime.explain import stale
from gradlint.runtime.explain.wording import percent
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.skip_reasons import TOO_LITTLE_MEMORY
from gradlint.runtime.replay.flow import FlowResult, Match, check_flow
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.replay.rounding import rounding_tolerance
from gradlint.runtime.verify.checks import formula
from gradlint.runtime.verify.checks.context import Check, CheckContext

NOT_FINITE = (
    "its real gradient held NaN or Inf; trace a step with finite "
    "gradients (`--steps`, `--start-step`)"
)
_UNEXPLAINED = (
    "the real step got another gradient than a clean call gives; look for state or memory that "
    "changes between its forward and its backward"
)
_COMPRESSED = "saved-tensor hooks changed its real gradient by over 5%; trace it without them"
_ROUNDED_AWAY = "its formula is right, but rounding dominated its real gradient; use a wider dtype"


def _run(context: CheckContext) -> Iterator[Evidence]:
    call, flow = context.call, context.flow
    if flow is None or flow.is_mixed:
        yield not_asked("it had no real gradient of its own")
        return
    if flow.is_lost:
        yield undecided(TOO_LITTLE_MEMORY, is_final=True)
        return
    result = check_flow(context.replay, flow, outputs_match=context.outputs_match)
    is_surrogate = context.status is Status.SURROGATE
    if result.match is Match.NOT_FINITE:
        yield undecided(NOT_FINITE, is_final=True)
    elif result.match is Match.STALE:
        fault = stale.cause_of(call, result.index, result.relative_gap, is_surrogate=is_surrogate)
        if fault is not None:
            yield failed(fault)
        elif call.saves_through_hooks:
            is_close = result.relative_gap <= tolerances.RESOLUTION
            doubt = undecided(_COMPRESSED, result.index, is_final=True)
            yield held(result.index, result.relative_gap) if is_close else doubt
        elif is_surrogate:
            yield dataclasses.replace(
                excused("a surrogate that changes from call to call", result.index),
                is_declared=context.intent.surrogate,
            )
        else:
            yield undecided(_UNEXPLAINED, result.index, is_final=True)
    elif result.match is Match.LAYOUT:
        yield failed(_misread_layout(call, flow, result))
    elif result.match is Match.PRECISION and context.status is Status.VERIFIED:
        yield from _of_narrow_kernel(context, result)
    else:
        yield held(resolution=rounding_tolerance(call))


def _misread_layout(call: Call, flow: ObservedGradients, result: FlowResult) -> Fault:
    name = call.input_name(result.index)
    strides = [list(snapshot.like.stride()) for snapshot in flow.incoming.values()]
    message = (
        f"backward misreads a strided incoming gradient: the gradient of `{name}` was off "
        f"by {percent(result.relative_gap)}"
    )
    evidence = {"input": name, "relative_gap": result.relative_gap, "strides": strides}
    return Fault(latent_fault.RULE, message, evidence, input_index=result.index)


def _of_narrow_kernel(context: CheckContext, result: FlowResult) -> Sequence[Evidence]:
    """The real dtype gives another gradient than float64. Is that more than its rounding?"""
    call, gap = context.call, result.relative_gap
    if gap <= max(tolerances.NARROW_DRIFT, 3 * rounding_tolerance(call)):
        return [held(result.index, gap)]
    exact = formula.evidence_at(context, Replay(call, None, context.replay.on_run))
    if status_of(exact)[0] is Status.VERIFIED:
        return [held(result.index, gap)]
    # Where the true gradient cancels to nothing, rounding is all that is left of it.
    is_dust = any(e.fault and e.fault.evidence.get("pattern") == "spurious" for e in exact)
    if any(each.fails for each in exact) and not is_dust and gap > tolerances.RESOLUTION:
        return exact
    return [undecided(_ROUNDED_AWAY, result.index, is_final=True)]


CHECK = Check(REAL_STEP, _run, order=80)
