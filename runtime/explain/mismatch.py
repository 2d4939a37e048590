"""Decides what a confirmed mismatch means: declared, deliberate, approximate, or a fault."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from gradlint.intent import Intent
from gradlint.results.evidence import Answer
from gradlint.runtime.codes import incorrect_gradient, surrogate_gradient
from gradlint.runtime.explain import wording
from gradlint.runtime.explain.patterns import elements_of
from gradlint.runtime.explain.surrogates import is_beyond_excuse, surrogate_kind
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.numerics.comparison import Comparison
from gradlint.runtime.numerics.step_search import UNDECIDED, Agreement, Judgement
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.verdict import Evidence, Fault, excused, failed, held, undecided

_LEAST_ITERATIONS = 5


def interpret(replay: Replay, judgements: Sequence[Judgement], intent: Intent) -> list[Evidence]:
    """The evidence on each input's formula."""
    evidence, excuse = [], replay.convention.excuse
    for judgement in judgements:
        for index in judgement.indices:
            if judgement.result in (Agreement.AGREES, Agreement.BOTH_ZERO):
                evidence.append(held(index, judgement.resolutions.get(index)))
            elif excuse is not None:
                evidence.append(excused(excuse, index))
            elif judgement.result in UNDECIDED:
                evidence.append(undecided(UNDECIDED[judgement.result], index))
    wrong = [judgement for judgement in judgements if judgement.result is Agreement.DISAGREES]
    if excuse is None and wrong:
        return _of_mismatches(replay, judgements, wrong, intent) + evidence
    if intent.scale is not None and all(each.answer is Answer.HELD for each in evidence):
        for each in evidence:
            # Fine enough to have seen the declared scale.
            if each.index is not None and (each.resolution or 1e9) < abs(intent.scale - 1) / 2:
                return [failed(broken_promise(replay.call, each.index, 1.0, intent.scale))]
    return evidence


def _of_mismatches(
    replay: Replay, judgements: Sequence[Judgement], wrong: Sequence[Judgement], intent: Intent
) -> list[Evidence]:
    call = replay.call
    if intent.scale is not None:
        return [_held_to_scale(call, judgement, intent.scale) for judgement in wrong]
    approximate = [j.indices[0] for j in wrong if is_approximate(call, j, intent)]
    evidence = [excused("an approximate gradient", index) for index in approximate]
    if not (wrong := [each for each in wrong if each.indices[0] not in approximate]):
        return evidence
    if call.callee.is_custom and (kind := surrogate_kind(replay, judgements)):
        mistaken = [judgement for judgement in wrong if is_beyond_excuse(replay, judgement, kind)]
        if not mistaken:
            note, reason = wording.surrogate_note(call, kind, wrong), surrogate_gradient.KINDS[kind]
            return [excused(reason, each.indices[0], note) for each in wrong] + evidence
        wrong = mistaken
    fault = wording.wrong_gradient(replay, wrong)
    return [Evidence(Answer.FAILED, each.indices[0], fault=fault) for each in wrong] + evidence


def _held_to_scale(call: Call, judgement: Judgement, declared: float) -> Evidence:
    comparison, (index,) = judgement.comparison, judgement.indices
    assert comparison is not None
    slack = max(comparison.tolerance, tolerances.APPROXIMATE * comparison.size) * abs(declared)
    if comparison.gap_of(comparison.claimed, declared) > slack:
        return failed(broken_promise(call, index, judgement.factor, declared))
    return excused("a declared scale, which holds", index)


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
    if gap <= stated or (judgement.factor is not None and gap <= tolerances.ROUNDED_CONSTANT):
        return True
    limit = max(tolerances.APPROXIMATE, 4 * torch.finfo(call.coarsest_dtype).eps)
    if limit < gap <= tolerances.SOLVER and _iterates_to_convergence(judgement):
        limit = tolerances.SOLVER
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
    return all(
        e.error <= tolerances.DIFFUSE * limit * max(abs(e.measured), typical) for e in elements
    )
