"""Decides what a confirmed mismatch means: declared, deliberate, approximate, or a fault."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from gradlint.intent import Intent
from gradlint.results.status import Status
from gradlint.runtime.codes import incorrect_gradient, surrogate_gradient
from gradlint.runtime.explain import wording
from gradlint.runtime.explain.patterns import elements_of
from gradlint.runtime.explain.surrogates import is_beyond_excuse, surrogate_kind
from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.numerics.comparison import Comparison
from gradlint.runtime.numerics.step_search import Agreement, Judgement
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.verdict import Fault, Verdict

APPROXIMATE_BELOW = 1e-3
_SOLVER_BELOW = 1e-2
_LEAST_ITERATIONS = 5
_ROUNDED_CONSTANT = 5e-5
"""What a constant given to five digits, such as 1.1284, may be off by."""


def interpret(replay: Replay, judgements: Sequence[Judgement], intent: Intent) -> Verdict:
    """The verdict on a call of which at least one input disagrees."""
    call = replay.call
    wrong = [judgement for judgement in judgements if judgement.result is Agreement.DISAGREES]
    if replay.convention.excuse is not None:
        return Verdict(Status.SURROGATE, replay.convention.excuse)
    if intent.scale is not None:
        return _hold_to_scale(call, wrong, intent.scale)
    wrong = [judgement for judgement in wrong if not is_approximate(call, judgement, intent)]
    if not wrong:
        return Verdict(Status.SURROGATE, "an approximate gradient")
    if call.callee.is_custom and (kind := surrogate_kind(replay, judgements)):
        mistaken = [judgement for judgement in wrong if is_beyond_excuse(replay, judgement, kind)]
        if not mistaken:
            note = wording.surrogate_note(call, kind, wrong)
            return Verdict(Status.SURROGATE, surrogate_gradient.KINDS[kind], [note])
        wrong = mistaken
    return Verdict(Status.FAILED, faults=[wording.wrong_gradient(replay, wrong)])


def _hold_to_scale(call: Call, wrong: Sequence[Judgement], declared: float) -> Verdict:
    for judgement in wrong:
        comparison, (index,) = judgement.comparison, judgement.indices
        assert comparison is not None
        slack = max(comparison.tolerance, APPROXIMATE_BELOW * comparison.size) * abs(declared)
        if comparison.gap_of(comparison.claimed, declared) > slack:
            return Verdict(
                Status.FAILED, faults=[broken_promise(call, index, judgement.factor, declared)]
            )
    return Verdict(Status.SURROGATE, "a declared scale, which holds")


def broken_promise(call: Call, index: int, factor: float | None, declared: float) -> Fault:
    name = call.input_name(index)
    found = "no constant multiple of" if factor is None else f"{wording.number(factor)} times"
    return Fault(
        incorrect_gradient.RULE,
        f"backward returns {found} the true gradient of `{name}`, "
        f"but `scale={wording.number(declared)}` is declared",
        {"input": name, "pattern": "factor", "factor": factor, "declared": declared},
        help="correct the backward or the declaration",
        input_index=index,
    )


def is_approximate(call: Call, judgement: Judgement, intent: Intent) -> bool:
    """A small gap, spread over the elements, and not a constant factor."""
    comparison, (index,) = judgement.comparison, judgement.indices
    assert comparison is not None
    stated = max(intent.rtol or 0.0, _solver_tolerance(call))
    gap = comparison.relative_gap if judgement.factor is None else abs(judgement.factor - 1)
    if gap <= stated or (judgement.factor is not None and gap <= _ROUNDED_CONSTANT):
        return True
    limit = max(APPROXIMATE_BELOW, 4 * torch.finfo(call.coarsest_dtype).eps)
    if limit < gap <= _SOLVER_BELOW and _iterates_to_convergence(judgement):
        limit = _SOLVER_BELOW
    is_scaled = judgement.factor is not None and judgement.function.points[index].numel() > 1
    if gap > limit or (is_scaled and not call.callee.is_from_torch):
        return False
    return _is_diffuse(judgement, comparison, limit)


def _iterates_to_convergence(judgement: Judgement) -> bool:
    """Whether forward keeps testing a tensor's value, as a loop with a stopping rule does."""
    if not isinstance(judgement.function, Replay):
        return False
    operations = judgement.function.run().operations
    return max(operations[name] for name in ("__bool__", "item")) >= _LEAST_ITERATIONS


def _solver_tolerance(call: Call) -> float:
    """A solver's gradient is only as exact as it was asked to be; its local errors add up."""
    asked = [call.argument(name) for name in ("rtol", "atol", "tol", "tolerance")]
    largest = max((value for value in asked if isinstance(value, float)), default=0.0)
    return min(10 * largest, 0.1) if call.callee.is_custom else 0.0


def _is_diffuse(judgement: Judgement, comparison: Comparison, limit: float) -> bool:
    (index,) = judgement.indices
    if judgement.function.precision is not torch.float64:
        return True  # Noise hides single elements.
    elements = elements_of(judgement.function, index, comparison)
    count = judgement.function.points[index].numel()
    typical = magnitude(comparison.pulled[0][index]) / math.sqrt(count)
    return all(e.error <= 20 * limit * max(abs(e.measured), typical) for e in elements)
