"""Backwards that are right only for the moves that their input can really make.

A covariance stays symmetric and a softmax stays normalised, so what a backward says of other
directions never reaches a weight.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradlint.core import ops
from gradlint.core.domains import spelled
from gradlint.runtime.domains import DOMAINS, rounding_of
from gradlint.runtime.explain.approximation import leniently
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude
from gradlint.runtime.numerics.formula import judge, judge_by_lines
from gradlint.runtime.numerics.judgement import Agreement
from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.replay.domain_constraint import SURFACES
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.replay.rounding import rounding_tolerance

_Projection = Callable[[Tensor], Tensor]


def agreement_on_manifold(replay: Replay, index: int) -> Agreement:
    """At best, over the manifolds that the input lies on. It disagrees if there are none."""
    result = Agreement.DISAGREES
    for _, confined in on_manifolds(replay, index):
        if (found := _agreement_of(confined, index)) is Agreement.AGREES:
            return found
        result = result if found in (Agreement.DISAGREES, Agreement.BOTH_ZERO) else found
    return result


def on_manifolds(replay: Replay, index: int) -> Iterator[tuple[str, Replay]]:
    """Each manifold that the input is kept on, with a replay that moves it only along that."""
    # A declared domain is a promise of exactness, and the mismatch was found within it.
    is_declared = index in replay.constraints and replay.constraints[index].names != ("positive",)
    for name, project in () if is_declared else _projections(replay, index):
        yield name, _confined(replay, index, project)


def declaration_for(replay: Replay, index: int) -> str | None:
    """The domain that the input lies in, and within which its gradient is right, as a comment."""
    point, tolerance = replay.points[index], rounding_of(replay.call.coarsest_dtype)
    for name in SURFACES if index not in replay.constraints else ():
        if DOMAINS[name].contains(point, tolerance):
            with contextlib.suppress(ReplayError):
                within = judge(replay.within({index: [name]}), index, thorough=False)
                if within.result is Agreement.AGREES:
                    return spelled(_declared_as(replay.call, index), [name])
    return None


def _declared_as(call: Call, index: int) -> str:
    """An input among `*args` goes by its position."""
    unnamed = list(enumerate(call.args))[len(call.callee.parameter_names) :]
    positions = (str(n) for n, value in unnamed if isinstance(value, Slot) and value.index == index)
    return next(positions, call.input_name(index))


def _projections(replay: Replay, index: int) -> Iterator[tuple[str, _Projection]]:
    point, tolerance = replay.points[index], rounding_tolerance(replay.call)
    # Nothing keeps a weight on a manifold, and a constant or diagonal start is there by chance.
    is_computed = not replay.call.inputs[index].is_weight and len(point.abs().unique()) > 2
    is_square = point.dim() >= 2 and point.shape[-1] == point.shape[-2]
    is_symmetric = is_square and distance(point, point.mH) <= tolerance * magnitude(point)
    if is_symmetric and (is_computed or _is_taken_as_symmetric(replay, index)):
        yield "symmetric", lambda direction: (direction + direction.mH) / 2
    for name, part in (("lower-triangular", torch.tril), ("upper-triangular", torch.triu)):
        if is_computed and is_square and not is_symmetric and part(point).equal(point):
            yield name, part
    for dim in range(point.dim()) if is_computed and not point.is_complex() else ():
        if _is_one(point.sum(dim), tolerance):
            yield "sums-to-one", _tangent(torch.ones_like(point), point, dim)
        elif _is_one(point.exp().sum(dim), tolerance):
            yield "log-probabilities", _tangent(point.exp(), torch.ones_like(point), dim)
        elif _is_one(point.square().sum(dim), tolerance):
            yield "unit-norm", _tangent(point, point, dim)


def _is_taken_as_symmetric(replay: Replay, index: int) -> bool:
    """Forward reads one triangle, or backward gives each pair of mirrored elements one gradient.

    A forgotten transpose is also right for symmetric moves, but gives a pair two.
    """
    if replay.run().operations.keys() & ops.READ_ONE_TRIANGLE:
        return True
    point, claim = replay.points[index], replay.claim(index)
    pairs = torch.ones_like(point, dtype=torch.bool).triu(1)
    if len(point[pairs].abs().unique()) < 2 or replay.call.inputs[index].is_parameter:
        return False
    upper, lower = claim[pairs], claim.mH[pairs]
    shared = upper * lower != 0
    return distance(upper[shared], lower[shared]) <= tolerances.APPROXIMATE * magnitude(upper)


def _is_one(totals: Tensor, tolerance: float) -> bool:
    return bool(((totals - 1).abs() <= tolerance).all())


def _tangent(normal: Tensor, along: Tensor, dim: int) -> _Projection:
    return lambda direction: direction - along * (normal * direction).sum(dim, keepdim=True)


def _confined(replay: Replay, index: int, project: _Projection) -> Replay:
    confined = replay.at({})
    confined.convention = dataclasses.replace(
        replay.convention,
        constrain=lambda _, moved, direction: project(direction) if moved == index else direction,
    )
    return confined


def _agreement_of(confined: Replay, index: int) -> Agreement:
    if (result := leniently(judge(confined, index, thorough=False))) is Agreement.AGREES:
        return result
    # Eigenvalues that are nearly equal bend a function too sharply for any one step.
    return leniently(judge_by_lines(confined, index, thorough=False))
