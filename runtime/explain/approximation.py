"""Gaps that come of approximating, and of no wrong formula."""

from __future__ import annotations

import contextlib
import dataclasses
import math

import torch

from gradlint.config.intent import Intent
from gradlint.runtime.explain.elements import elements_of
from gradlint.runtime.internals.trees import replace_leaves
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.numerics.formula import judge, judge_by_lines
from gradlint.runtime.numerics.judgement import Agreement, Judgement
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.replay import Replay, ReplayError

_LEAST_ITERATIONS = 5


def gap_of(judgement: Judgement) -> float:
    assert judgement.comparison is not None
    is_scaled = judgement.factor is not None
    return abs((judgement.factor or 0.0) - 1) if is_scaled else judgement.comparison.relative_gap


def is_negligible(call: Call, judgement: Judgement, intent: Intent) -> bool:
    """Declared, or too small to speak of."""
    gap = gap_of(judgement)
    is_rounded_constant = judgement.factor is not None and gap <= tolerances.ROUNDED_CONSTANT
    if gap <= (intent.rtol or 0.0) or is_rounded_constant:
        return True
    return _is_diffuse(call, judgement, tolerances.APPROXIMATE)


def is_solver_error(replay: Replay, judgement: Judgement) -> bool:
    """Whether the gap is what a solver leaves when it stops."""
    if gap_of(judgement) > tolerances.LOOSE_SOLVER:
        return False
    iterates = has_stopping_rule(replay)
    if iterates and _is_diffuse(replay.call, judgement, tolerances.SOLVER):
        return True
    with contextlib.suppress(ReplayError):
        return _closes_when_tightened(replay, judgement) or (
            iterates and _closes_over_long_steps(judgement)
        )
    return False


def _closes_over_long_steps(judgement: Judgement) -> bool:
    """A solver's slope converges later than its value, and a long step rests on values alone."""
    (index,), gap = judgement.indices, gap_of(judgement)
    again = judge_by_lines(judgement.function, index, thorough=False)
    if again.holds:
        return again.resolutions.get(index, math.inf) < gap
    return not again.doubt and gap_of(again) < gap / 3


def has_stopping_rule(replay: Replay) -> bool:
    """Whether forward keeps comparing a tensor with a bound, and reading the answer."""
    operations = replay.run().operations
    reads = max(operations[name] for name in ("__bool__", "item"))
    # A loop that only looks for NaN in each row reads as often.
    checks = sum(operations[name] for name in ("isnan", "isinf", "isfinite"))
    return reads - checks >= _LEAST_ITERATIONS


def _is_diffuse(call: Call, judgement: Judgement, limit: float) -> bool:
    """Within the limit, spread over the elements, and not a constant factor."""
    function, comparison, (index,) = judgement.function, judgement.comparison, judgement.indices
    assert comparison is not None
    count = function.points[index].numel()
    is_scaled = judgement.factor is not None and count > 1 and not call.callee.is_from_torch
    if gap_of(judgement) > limit or is_scaled:
        return False
    if function.precision is not torch.float64:
        return True  # Noise hides single elements.
    typical = magnitude(comparison.vjps[0][index]) / math.sqrt(count)
    return all(
        element.error <= tolerances.DIFFUSE * limit * max(abs(element.measured), typical)
        for element in elements_of(function, index, comparison)
    )


def _closes_when_tightened(replay: Replay, judgement: Judgement) -> bool:
    """A small argument is a tolerance, whatever its name, if the gap shrinks with it, and it is no
    coefficient: less of it makes more work, or a little less makes no difference at all."""
    (index,), tight = judgement.indices, _with_small_arguments(replay, 1e-2)
    if tight is None or (nudged := _with_small_arguments(replay, 1 - 1e-6)) is None:
        return False
    is_threshold = torch.equal(nudged.centre(), replay.centre())
    is_threshold &= torch.equal(nudged.claim(index), replay.claim(index))
    if not (is_threshold or _work_of(tight) > _work_of(replay)):
        return False
    again = judge(tight, index, thorough=False)
    return again.holds or (not again.doubt and gap_of(again) < gap_of(judgement) / 3)


def _with_small_arguments(replay: Replay, factor: float) -> Replay | None:
    def scaled(value: float) -> float:
        return value * factor if 0 < value <= tolerances.LOOSE_SOLVER else value

    call, other = replay.call, replay.at({})
    arguments = (call.args, call.kwargs)
    if (replaced := replace_leaves(arguments, float, scaled)) is arguments:
        return None
    other.call = dataclasses.replace(call, args=replaced[0], kwargs=replaced[1])
    return other


def _work_of(replay: Replay) -> int:
    run = replay.run()
    run.vjp([torch.ones_like(output) for output in run.outputs])
    return run.operations.total()


def leniently(judgement: Judgement) -> Agreement:
    """For a forward that iterates, or adds jitter, so that its backward is seldom exact."""
    is_close = judgement.result is Agreement.DISAGREES and gap_of(judgement) <= tolerances.SOLVER
    return Agreement.AGREES if is_close else judgement.result
