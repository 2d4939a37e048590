"""Is backward the derivative of forward?"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from gradlint.results.evidence import FORMULA, Answer
from gradlint.results.status import Status
from gradlint.runtime.checks.inquiry import Check, Inquiry
from gradlint.runtime.explain import mismatch, zeros
from gradlint.runtime.numerics.step_search import (
    Agreement,
    check_formula,
)
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.verdict import (
    Evidence,
    excused,
    held,
)

_TRAINING_DRIFT = 2**-4


def _ask(inquiry: Inquiry) -> Sequence[Evidence]:
    return evidence_at(inquiry, inquiry.replay)


def evidence_at(inquiry: Inquiry, replay: Replay) -> Sequence[Evidence]:
    intent, precedent = inquiry.intent, inquiry.precedent
    if intent.surrogate:
        return [excused("a declared surrogate")]
    if precedent is not None and precedent.status is Status.SURROGATE:
        return [excused(precedent.reason)]
    judgements = check_formula(replay, thorough=inquiry.is_first_custom_call)
    evidence = mismatch.interpret(replay, judgements, intent) or [held()]
    if any(each.answer is not Answer.HELD for each in evidence):
        return evidence
    if all(judgement.result is Agreement.BOTH_ZERO for judgement in judgements):
        return [zeros.evidence_of(replay)]
    return (inquiry.is_first_custom_call and _once_trained(inquiry, replay)) or evidence


def _once_trained(inquiry: Inquiry, replay: Replay) -> list[Evidence] | None:
    """A gain of all ones, or a bias of all zeros, hides a backward that forgets it."""
    call = inquiry.call
    uniform = {
        index: replay.direction(index, seed=11).abs().to(point.dtype)
        for index, point in replay.points.items()
        if call.inputs[index].is_parameter and (bool((point == 1).all()) or not point.any())
    }
    if not uniform or replay.precision is not torch.float64:
        return None
    trained = replay.at(replay.moved(uniform, _TRAINING_DRIFT))
    try:
        judgements = check_formula(trained, thorough=False)
        if all(judgement.result is not Agreement.DISAGREES for judgement in judgements):
            return None
        evidence = mismatch.interpret(trained, judgements, inquiry.intent)
    except ReplayError:
        return None
    names = " and ".join(f"`{call.input_name(index)}`" for index in uniform)
    return [_reworded(each, f"once training moves {names}, ") for each in evidence]


def _reworded(evidence: Evidence, prefix: str) -> Evidence:
    if (fault := evidence.fault) is None:
        return evidence
    fault = dataclasses.replace(fault, message=prefix + fault.message)
    return dataclasses.replace(evidence, fault=fault)


CHECK = Check(FORMULA, _ask, lambda inquiry: inquiry.call.callee.kind is not Kind.REGION)
