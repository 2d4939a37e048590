"""Is backward the derivative of forward?"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

import torch

from gradlint.results.evidence import FORMULA, Answer
from gradlint.results.status import Status
from gradlint.runtime.evidence import Evidence, declared, failed, held, status_of, undecided
from gradlint.runtime.explain import mismatch, zeros
from gradlint.runtime.explain.estimators import dead_estimator
from gradlint.runtime.numerics.formula import check_formula
from gradlint.runtime.numerics.judgement import Agreement
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.replay.flow import real_cotangent
from gradlint.runtime.replay.precision import keeps_precision, reproduces
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.verify.checks.context import Check, CheckContext

_ILL_CONDITIONED = "its formula is right, but float32 is too coarse at these values; use float64"
_EMPTY = "its tensors are empty, so there is nothing to compare; trace a step that gives it data"


def _run(context: CheckContext) -> Sequence[Evidence]:
    evidence = evidence_at(context, context.replay)
    is_narrow = context.replay.wide is None and context.call.coarsest_dtype is torch.float32
    if is_narrow and context.call.callee.is_custom and any(each.fails for each in evidence):
        with contextlib.suppress(ReplayError):
            return _of_ill_conditioned(context) or evidence
    return evidence


def _of_ill_conditioned(context: CheckContext) -> Sequence[Evidence] | None:
    """Where float64 gives other outputs and a right gradient, rounding is to blame."""
    wide = Replay(context.call, torch.float64, context.replay.on_run)
    if reproduces(context.call, wide.run()) or not keeps_precision(wide):
        return None
    evidence = evidence_at(context, wide)
    status = status_of(evidence)[0]
    if status is Status.VERIFIED:
        return [undecided(_ILL_CONDITIONED, is_final=True)]
    return evidence if status is Status.SURROGATE else None


def evidence_at(context: CheckContext, replay: Replay) -> Sequence[Evidence]:
    call, earlier = (
        context.call,
        context.previous_verdict.on(FORMULA) if context.previous_verdict else [],
    )
    if context.intent.surrogate:
        return [declared("a declared surrogate")]
    if context.previous_verdict and context.previous_verdict.status is Status.SURROGATE and earlier:
        return [dataclasses.replace(each, fault=None) for each in earlier]
    # A kernel's edges depend on its shapes and options, which an earlier call has vouched for.
    is_vouched_for = bool(earlier) and all(each.answer is Answer.HELD for each in earlier)
    thorough = call.callee.is_custom and not is_vouched_for
    if thorough and context.flow is not None:
        replay.real_cotangent = real_cotangent(replay, context.flow)
    if not (judgements := check_formula(replay, thorough=thorough)):
        return [undecided(_EMPTY, is_final=True) if call.callee.is_custom else held()]
    is_repeat = any(each.fails for each in earlier)
    evidence = mismatch.interpret(replay, judgements, context.intent, is_repeat=is_repeat)
    zero = [j.indices[0] for j in judgements if j.result is Agreement.BOTH_ZERO]
    is_flat = len(zero) == len(judgements) and all(each.answer is Answer.HELD for each in evidence)
    if is_flat and (of_zeros := zeros.evidence_of(replay)).answer is not Answer.HELD:
        return [of_zeros]
    if thorough and not call.callee.is_from_torch and not any(each.fails for each in evidence):
        dead = {i: fault for i in zero if (fault := dead_estimator(replay, i))}
        evidence = [failed(dead[e.index]) if e.index in dead else e for e in evidence]
    is_held = all(each.answer is Answer.HELD for each in evidence)
    return [held()] if is_held and len(zero) == len(judgements) else evidence


CHECK = Check(FORMULA, _run, lambda context: context.call.callee.kind is not Kind.REGION, order=40)
