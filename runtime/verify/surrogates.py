"""Recognises the shapes of Function whose backward is not the derivative, on purpose."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.runtime.verify.closeness import distance
from gradlint.runtime.verify.comparison import Comparison, rms
from gradlint.runtime.verify.formula import Outcome, Result, judge
from gradlint.runtime.verify.replay import Replay, ReplayError
from gradlint.runtime.verify.subject import Subject
from gradlint.runtime.verify.vectors import as_real, flatten, norm

_BISECTIONS = 14


def surrogate_kind(replay: Replay, outcomes: Sequence[Outcome]) -> str | None:
    """`identity`, `step`, `clamp` or `epsilon`; None for a mismatch that looks like a mistake."""
    wrong = [
        (outcome, outcome.comparison)
        for outcome in outcomes
        if outcome.result is Result.DISAGREES and outcome.comparison is not None
    ]
    with contextlib.suppress(ReplayError):
        if _is_identity(replay):
            return "identity"
        is_constant = all(o.comparison is not None and o.comparison.is_flat for o in outcomes)
        if is_constant or any(_is_quantised(*entry) for entry in wrong):
            return "step"
        if any(_is_clamp(*entry) for entry in wrong):
            return "clamp"
        if all(_is_guarded(replay, *entry) for entry in wrong):
            return "epsilon"
    return None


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


def _is_quantised(outcome: Outcome, comparison: Comparison) -> bool:
    """The forward moves in jumps, and the backward claims the slope that they lack."""
    lacks_slope = comparison.size < 0.6 * rms(comparison.claimed) and outcome.factor is None
    return lacks_slope and _jumps(outcome.subject, outcome.indices[0])


def _jumps(subject: Subject, index: int) -> bool:
    direction = {index: subject.direction(index, seed=8)}

    def values(length: float) -> Tensor:
        return subject.values(subject.moved(direction, length)).nan_to_num(0, 0, 0)

    low, high = -0.71, 0.83
    at_low, at_high = values(low), values(high)
    changes = []
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        at_middle = values(middle)
        left, right = (float((at_middle - end).abs().max()) for end in (at_low, at_high))
        if left >= right:
            high, at_high = middle, at_middle
        else:
            low, at_low = middle, at_middle
        changes.append(max(left, right))
    # Halving the interval halves a continuous change, and leaves a jump as it is.
    return changes[-1] > 0.5 * changes[-5] > 0


def _is_clamp(outcome: Outcome, comparison: Comparison) -> bool:
    """An elementwise clamp whose backward also lets gradient through where it saturates."""
    subject, (index,) = outcome.subject, outcome.indices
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
        passes_through = torch.allclose(ratio, torch.ones_like(ratio), rtol=0.02)
        is_linear = _is_constant(true[is_active])
        is_smoothed = is_linear and bool((ratio > 0).all()) and not _is_constant(ratio)
        if not (passes_through or is_smoothed):
            return False
    return _can_leave(subject, index, is_flat)


def _is_constant(values: Tensor) -> bool:
    return float(values.max() - values.min()) <= 0.02 * float(values.abs().max())


def _can_leave(subject: Subject, index: int, is_flat: Tensor) -> bool:
    """A saturated output comes back for other inputs; one that a mask zeroed never does."""
    point, centre = subject.points[index], subject.centre()
    others = (-point, point * 1e-3, point + 1e3, point - 1e3)
    return any(bool((subject.values({index: other}) != centre)[is_flat].any()) for other in others)


def _is_guarded(replay: Replay, outcome: Outcome, comparison: Comparison) -> bool:
    """Whether the backward is right once the epsilons that only it uses are taken out."""
    (index,) = outcome.indices
    unguarded = replay.at(outcome.subject.points)
    unguarded.drops_guards = ("forward", "backward")
    if norm((flatten(unguarded.run().outputs) - outcome.subject.centre()).nan_to_num()) > 0:
        unguarded.drops_guards = ("backward",)
    if not distance(unguarded.pull(comparison.cotangents[0])[index], comparison.pulled[0][index]):
        return False
    return judge(unguarded, index).result is Result.AGREES


def responds_at_all(subject: Subject) -> bool:
    """Whether any change to the inputs reaches the outputs, which `0 = 0` needs to mean much."""
    directions = {index: subject.direction(index, seed=9, floor=1.0) for index in subject.points}
    with contextlib.suppress(ReplayError):
        return any(
            bool((subject.values(subject.moved(directions, length)) != subject.centre()).any())
            for length in (1.0, -1.0, 100.0, -100.0)
        )
    return False
