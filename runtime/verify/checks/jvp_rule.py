"""Is the `jvp` rule the derivative of forward, or else the transpose of a surrogate backward?"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradlint.results.evidence import JVP
from gradlint.results.status import Status
from gradlint.runtime.codes import incorrect_jvp
from gradlint.runtime.evidence import Evidence, excused, failed, held, not_asked, undecided
from gradlint.runtime.explain.wording import number, off_by
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude
from gradlint.runtime.numerics.differentiable import Points
from gradlint.runtime.numerics.judgement import Agreement
from gradlint.runtime.numerics.step_search import nearby
from gradlint.runtime.numerics.tangents import TangentGap, adjoint_gap, judge_tangents
from gradlint.runtime.numerics.vectors import flatten
from gradlint.runtime.record.transform_rules import jvp_rule
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.replay.transformed import DualRun
from gradlint.runtime.verify.checks.context import Check, CheckContext
from gradlint.runtime.verify.checks.probing import MAX_IN_TURN
from gradlint.runtime.verify.checks.rule_faults import allowance, fault_in, is_refusal

_ALL_SUBSETS_UP_TO = 4
_UNMEASURED = "forward's slope could not be measured; try other input values, or float64"


def _run(context: CheckContext) -> Iterator[Evidence]:
    replay = context.replay
    indices = [index for index in replay.points if _may_have_tangent(context, index)][:MAX_IN_TURN]
    if not indices:
        yield not_asked("no input needed a derivative")
    alone: dict[int, Tensor] = {}
    for subset in _subsets(indices):
        try:
            found = _push(replay, {index: replay.direction(index, seed=30) for index in subset})
            if len(subset) == 1:
                alone[subset[0]] = found
                evidence = _of_one(context, subset[0])
            elif not (evidence := _of_several(context, subset, found, alone)).fails:
                continue
        except ReplayError as error:
            evidence = _of_error(context, subset, error)
        yield evidence
        if evidence.fails:
            return


def _may_have_tangent(context: CheckContext, index: int) -> bool:
    """An input that the program only batched may be a constant, unless backward says otherwise."""
    replay, use = context.replay, context.use
    if use is None or index in use.with_tangent | use.with_gradient:
        return replay.points[index].numel() > 0
    return _has_backward(replay) and bool(replay.claim(index).any())


def _subsets(indices: Sequence[int]) -> Iterator[tuple[int, ...]]:
    count = len(indices)
    sizes = range(1, count + 1) if count <= _ALL_SUBSETS_UP_TO else (1, count - 1, count)
    for size in sizes:
        yield from itertools.combinations(indices, size)


def _push(replay: Replay, tangents: Points) -> Tensor:
    return flatten(DualRun(replay, tangents).tangents)


def _of_one(context: CheckContext, index: int) -> Evidence:
    """Backward, where it stands, is the cheaper witness, and serves in any dtype."""
    replay, status = context.replay, context.status
    rounding, mirrored = _rounding(replay), math.inf
    with contextlib.suppress(ReplayError):
        mirrored = adjoint_gap(replay, _push, index)
    if mirrored <= rounding and status in (Status.VERIFIED, Status.SURROGATE):
        return held(index, 2 * rounding)
    limit = allowance(context)
    result, gap = judge_tangents(replay, _push, index, limit)
    if result is Agreement.DISAGREES:
        # At a tie, the rule may choose another subgradient than the differences do.
        with contextlib.suppress(ReplayError):
            again = judge_tangents(nearby(replay), _push, index, limit)
            result, gap = again if again[0] is Agreement.AGREES else (result, gap)
    if result is Agreement.AGREES:
        return held(index, gap.relative)
    if result is Agreement.DISAGREES and gap.is_flat and mirrored <= rounding:
        return not_asked("forward does not read an input that backward and `jvp` both agree on")
    if result is Agreement.DISAGREES:
        return _of_mismatch(context, index, gap, mirrored)
    if status is Status.VERIFIED and tolerances.RESOLUTION < mirrored < math.inf:
        gap = TangentGap(adjoint_gap(nearby(replay), _push, index))
        if gap.relative > max(tolerances.RESOLUTION, rounding, limit):
            return _of_mismatch(context, index, gap, mirrored)
    is_used = context.use is not None and index in context.use.with_tangent
    return undecided(_UNMEASURED, index) if is_used else not_asked(_UNMEASURED)


def _of_mismatch(context: CheckContext, index: int, gap: TangentGap, mirrored: float) -> Evidence:
    is_surrogate, name = context.status is Status.SURROGATE, context.call.input_name(index)
    if (context.intent.surrogate or gap.is_flat) and not _has_backward(context.replay):
        return excused("a surrogate for forward mode alone", index)
    if is_surrogate and mirrored <= tolerances.SOLVER:
        return held(index, mirrored)
    replay = context.replay
    direction = replay.direction(index, seed=30)
    once, twice = (_push(replay, {index: scale * direction}) for scale in (1, 2))
    if not once.any():
        problem = f"drops the tangent of `{name}`"
    elif torch.equal(once, twice):
        problem = f"ignores the value of the tangent of `{name}`"
    elif is_surrogate:
        problem = f"agrees with neither forward nor the surrogate backward along `{name}`"
    elif gap.factor is not None:
        problem = f"returns {number(gap.factor)} times the true derivative along `{name}`"
    else:
        problem = f"returns a wrong derivative along `{name}`, {off_by(gap.relative)}"
    return _failure(context, [index], problem, {"relative_gap": gap.relative})


def _has_backward(replay: Replay) -> bool:
    with contextlib.suppress(ReplayError):
        replay.claim(next(iter(replay.points)))
        return True
    return False


def _of_several(
    context: CheckContext, subset: Sequence[int], found: Tensor, alone: dict[int, Tensor]
) -> Evidence:
    """A derivative is linear, so what several tangents give is the sum of what each gives."""
    if not all(index in alone for index in subset):
        return held()
    parts = torch.stack([alone[index] for index in subset])
    gap = distance(found, parts.sum(0)) / (max(magnitude(parts), magnitude(found)) or 1.0)
    if gap <= _rounding(context.replay) or gap <= allowance(context):
        return held()
    problem = f"is {off_by(gap)} when {_having(context, subset)}, though right for each"
    return _failure(context, subset, problem, {"relative_gap": gap})


def _of_error(context: CheckContext, subset: Sequence[int], error: ReplayError) -> Evidence:
    if is_refusal(error):
        return not_asked(f"it refuses when {_having(context, subset)}: {error.summary}")
    exact = Replay(context.call, None, context.replay.on_run)
    try:
        exact.run(frozen=exact.points)
    except ReplayError:
        return not_asked("its forward needs an input that requires a gradient")
    try:
        _push(exact, {index: exact.direction(index, seed=30) for index in subset})
    except ReplayError as again:
        problem = f"raises when {_having(context, subset)}: {again.summary}"
        return _failure(context, subset, problem, {"exception": again.summary})
    return not_asked(f"in another dtype, or at other values, it raised {error.summary}")


def _having(context: CheckContext, subset: Sequence[int]) -> str:
    names = " and ".join(f"`{context.call.input_name(index)}`" for index in subset)
    only = "only " * (len(subset) < len(context.replay.points))
    return f"{only}{names} {'have tangents' if len(subset) > 1 else 'has a tangent'}"


def _rounding(replay: Replay) -> float:
    eps = torch.finfo(replay.precision).eps
    return tolerances.SLACK.get(replay.precision, tolerances.ROUNDING_ULPS * eps)


def _failure(
    context: CheckContext, subset: Sequence[int], problem: str, facts: dict[str, object]
) -> Evidence:
    used = context.use.with_tangent if context.use else frozenset()
    facts = {"tangents": [context.call.input_name(index) for index in subset], **facts}
    did_harm = used == set(subset) if "exception" in facts else used.issuperset(subset)
    method = jvp_rule(context.call.callee)
    return failed(
        fault_in(method, incorrect_jvp.RULE, f"`jvp` {problem}", facts, did_harm=did_harm)
    )


def _applies(context: CheckContext) -> bool:
    return context.is_first_third_party_call and jvp_rule(context.call.callee) is not None


CHECK = Check(JVP, _run, _applies, is_aside=True, order=140)
