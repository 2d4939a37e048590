"""Recognises the shapes of Function whose backward is not the derivative, on purpose."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradlint import ops
from gradlint.runtime.explain.manifolds import holds_on_manifold
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance
from gradlint.runtime.numerics.comparison import Comparison, rms
from gradlint.runtime.numerics.differentiable import Differentiable
from gradlint.runtime.numerics.step_search import Agreement, Judgement, judge
from gradlint.runtime.numerics.vectors import as_real, flatten, norm, shaped_like
from gradlint.runtime.replay.replay import Replay, ReplayError

_BISECTIONS = 14


def surrogate_kind(replay: Replay, judgements: Sequence[Judgement]) -> str | None:
    """A key of `surrogate_gradient.KINDS`; None for a mismatch that looks like a mistake."""
    wrong = [
        (judgement, judgement.comparison)
        for judgement in judgements
        if judgement.result is Agreement.DISAGREES and judgement.comparison is not None
    ]
    is_constant = all(o.comparison is not None and o.comparison.is_flat for o in judgements)
    tests: dict[str, Callable[[], bool]] = {
        "identity": lambda: _is_identity(replay),
        "step": lambda: is_constant or any(_is_quantised(replay, *entry) for entry in wrong),
        "clamp": lambda: any(_is_clamp(*entry) or _is_projection(*entry) for entry in wrong),
        "epsilon": lambda: all(_is_guarded(replay, *entry) for entry in wrong),
        "constrained": lambda: all(holds_on_manifold(replay, judgement) for judgement, _ in wrong),
    }
    for kind, test in tests.items():
        # A test may move an input out of the forward's domain.
        with contextlib.suppress(ReplayError):
            if test():
                return kind
    return None


def is_beyond_excuse(replay: Replay, judgement: Judgement, kind: str) -> bool:
    """A mismatch that the surrogate's kind does not account for."""
    comparison, (index,) = judgement.comparison, judgement.indices
    if kind == "identity" or comparison is None:
        return False
    first, second = (pulled[index] for pulled in comparison.pulled[:2])
    if first is None or second is None:
        # Whatever else is deliberate, a weight that is passed in is meant to train.
        return replay.call.inputs[index].is_parameter and not _is_codebook(replay, index)
    if kind != "step":
        return False
    if any(comparison.claimed) and torch.equal(first.to_dense(), second.to_dense()):
        return sum(replay.output_sizes()) > 1  # It ignores the incoming gradient.
    if judgement.factor is not None and 0 < judgement.factor < 1:
        return False  # A quantiser's own scale is often made to learn more slowly.
    with contextlib.suppress(ReplayError):
        return not comparison.is_flat and _is_untouched_by_rounding(replay, judgement)
    return False


def _is_codebook(replay: Replay, index: int) -> bool:
    """The output is picked from this weight, which a loss term or an average of its own trains."""
    codes, outputs = replay.points[index], replay.run().outputs
    return codes.dim() > 1 and bool(torch.isin(as_real(outputs[0]), as_real(codes)).all())


def _rounds(replay: Replay) -> bool:
    return not ops.STEPS.isdisjoint(replay.run().operations)


def _is_untouched_by_rounding(replay: Replay, judgement: Judgement) -> bool:
    """The forward is smooth in this input, and its gradient is not that of the unrounded one."""
    (index,) = judgement.indices
    if not _rounds(replay) or any(_jumps(judgement.function, index, reach) for reach in (1, 30)):
        return False
    unrounded = replay.at(judgement.function.points)
    unrounded.drops_rounding = True
    return judge(unrounded, index).result is Agreement.DISAGREES


def _is_identity(replay: Replay) -> bool:
    """Whether every output is an input, also when all the inputs move: a gain may just be 1."""
    moved = replay.moved({i: replay.direction(i, seed=7) for i in replay.points}, 0.25)
    run = replay.run(moved)
    arguments = [i for i, item in enumerate(replay.call.inputs) if item.is_argument]
    given = [as_real(moved[i] if i in moved else replay.value_of(i)) for i in arguments]
    slack = 2 * torch.finfo(replay.call.coarsest_dtype).eps
    return all(
        any(
            value.shape == output.shape and torch.allclose(output, value, slack, 0, equal_nan=True)
            for value in given
        )
        for output in map(as_real, run.outputs)
    )


def _is_quantised(replay: Replay, judgement: Judgement, comparison: Comparison) -> bool:
    """The forward moves in jumps, and the backward claims the slope that they lack.

    A quantiser that takes its scale from the data has a slope too, by way of that scale.
    """
    lacks_slope = comparison.size < 0.6 * rms(comparison.claimed)
    is_candidate = judgement.factor is None and (
        lacks_slope or _passes_through(judgement, comparison) or _rounds(replay)
    )
    return is_candidate and _jumps(judgement.function, judgement.indices[0])


def _passes_through(judgement: Judgement, comparison: Comparison) -> bool:
    """Whether each element's gradient is the incoming one, or zero."""
    gradient, incoming = comparison.pulled[0][judgement.indices[0]], comparison.cotangents[0]
    if gradient is None or len(claim := as_real(gradient)) != len(incoming):
        return False
    is_passed = torch.isclose(claim, incoming, rtol=0.01, atol=0)
    return bool(claim.any()) and bool((is_passed | (claim == 0)).all())


def _is_projection(judgement: Judgement, comparison: Comparison) -> bool:
    """A clamp of the norm: it leaves small inputs, and its own results, as they are."""
    function, (index,) = judgement.function, judgement.indices
    point = function.points[index]
    if not _passes_through(judgement, comparison):
        return False
    claim = as_real(comparison.pulled[0][index])  # type: ignore[arg-type]
    if claim.count_nonzero() < comparison.cotangents[0].count_nonzero():
        return False
    fixed = (point * 1e-6, shaped_like(function.centre(), point))
    return all(torch.allclose(function.values({index: x}), as_real(x), 1e-4, 0) for x in fixed)


def _jumps(function: Differentiable, index: int, reach: float = 1.0) -> bool:
    direction = {index: function.direction(index, seed=8)}

    def values(length: float) -> Tensor:
        return function.values(function.moved(direction, reach * length)).nan_to_num(0, 0, 0)

    low, high = -0.71, 0.83
    line = [values(length) for length in (low, (low + high) / 2, high)]
    bends = []
    for _ in range(_BISECTIONS):
        # Follow the half that bends most: a steep slope must not draw the search from a jump.
        quarter = (high - low) / 4
        line = [line[0], values(low + quarter), line[1], values(high - quarter), line[2]]
        halves = [float((line[n] - 2 * line[n + 1] + line[n + 2]).abs().max()) for n in (0, 2)]
        start = 0 if halves[0] >= halves[1] else 2
        low, line = low + start * quarter, line[start : start + 3]
        high = low + 2 * quarter
        bends.append(max(halves))
    # Halving the interval at least halves a continuous bend, and leaves a jump as it is.
    noise = min(64 * torch.finfo(function.precision).eps, 0.02) * float(line[1].abs().max())
    return bends[-1] > max(0.5 * max(bends[-6:-3]), noise)


def _is_clamp(judgement: Judgement, comparison: Comparison) -> bool:
    """An elementwise clamp whose backward also lets gradient through where it saturates."""
    function, (index,) = judgement.function, judgement.indices
    measurement, gradient = comparison.measurement, comparison.pulled[0][index]
    slope, cotangent = measurement.slopes[0], comparison.cotangents[0]
    if gradient is None or gradient.numel() != len(slope) or gradient.is_complex():
        return False
    true = slope / as_real(measurement.directions[0][index])
    claims = [as_real(pulled[index]) for pulled in comparison.pulled]  # type: ignore[arg-type]
    claimed = claims[0] / cotangent
    is_flat, is_active = (cotangent != 0) & (slope == 0), (cotangent != 0) & (slope != 0)
    if not any(claim[is_flat].any() for claim in claims):
        return False
    if is_active.any():
        ratio = claimed[is_active] / true[is_active]
        passes_through = torch.allclose(ratio, torch.ones_like(ratio), rtol=tolerances.SAME_SLOPE)
        is_linear = _is_constant(true[is_active])
        is_smoothed = is_linear and bool((ratio > 0).all()) and not _is_constant(ratio)
        # With several inputs and a varying slope it is a fused op, which has forgotten its mask.
        is_fused = not is_linear and len(function.points) > 1
        if is_fused or not (passes_through or is_smoothed):
            return False
    return _can_leave(function, index, is_flat)


def _is_constant(values: Tensor) -> bool:
    return float(values.max() - values.min()) <= tolerances.SAME_SLOPE * float(values.abs().max())


def _can_leave(function: Differentiable, index: int, is_flat: Tensor) -> bool:
    """A saturated output comes back for other inputs; one that a mask zeroed never does."""
    point, centre = function.points[index], function.centre()
    others = (-point, point * 1e-3, point + 1e3, point - 1e3)
    return any(bool((function.values({index: other}) != centre)[is_flat].any()) for other in others)


def _is_guarded(replay: Replay, judgement: Judgement, comparison: Comparison) -> bool:
    """Whether the backward is right once the epsilons that only it uses are taken out."""
    (index,) = judgement.indices
    unguarded = replay.at(judgement.function.points)
    unguarded.drops_guards = ("forward", "backward")
    if norm((flatten(unguarded.run().outputs) - judgement.function.centre()).nan_to_num()) > 0:
        unguarded.drops_guards = ("backward",)
    if not distance(unguarded.vjp(comparison.cotangents[0])[index], comparison.pulled[0][index]):
        return False
    return judge(unguarded, index).result is Agreement.AGREES
