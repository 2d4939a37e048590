"""Recognises the shapes of Function whose backward is not the derivative, on purpose.

Each input is judged by itself: a shape excuses only what it explains.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch

from gradlint.runtime.explain import estimators, identities
from gradlint.runtime.explain.clamps import is_clamp
from gradlint.runtime.explain.expectation import is_unbiased
from gradlint.runtime.explain.factors import is_exact_where_unique
from gradlint.runtime.explain.jumps import jump_in, rounds_visibly
from gradlint.runtime.explain.manifolds import agreement_on_manifold
from gradlint.runtime.explain.tangents import exact_in_tangent_space
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance
from gradlint.runtime.numerics.comparison import rms
from gradlint.runtime.numerics.formula import judge
from gradlint.runtime.numerics.judgement import Agreement, Judgement
from gradlint.runtime.numerics.vectors import (
    as_real,
    flatten,
    norm,
)
from gradlint.runtime.replay.replay import Replay, ReplayError

UNTOLD = (
    "it is wrong for moves that leave its input's symmetry or normalisation, and the other moves "
    "could not be measured; try it in float64, or on better conditioned values"
)


def kinds_of(replay: Replay, judgements: Sequence[Judgement]) -> dict[int, str]:
    """For each mismatch that is explained, a key of `surrogate_gradient.KINDS`, or `UNTOLD`."""
    wrong = {each.indices[0]: each for each in judgements if each.result is Agreement.DISAGREES}
    with contextlib.suppress(ReplayError):
        if (sources := identities.sources_of(replay)) is not None:
            return {i: "identity" for i in wrong if not identities.is_misrouted(replay, sources, i)}
    if len(tangent := exact_in_tangent_space(replay, list(wrong))) == len(wrong):
        return dict.fromkeys(tangent, "tangent")
    if _drops_its_mask(replay):
        return {}
    kinds = _of_steps(replay, judgements, wrong)
    on_manifold = functools.cache(functools.partial(agreement_on_manifold, replay))
    tests: dict[str, Callable[[Judgement], bool]] = {
        "clamp": lambda each: is_clamp(replay, each) and jump_in(replay, each.indices[0]) is None,
        "epsilon": lambda judgement: _is_guarded(replay, judgement),
        "constrained": lambda judgement: on_manifold(judgement.indices[0]) is Agreement.AGREES,
        "factor": lambda judgement: is_exact_where_unique(replay, judgement.indices[0]),
        "unbiased": lambda judgement: is_unbiased(replay, judgement.indices[0]),
        UNTOLD: lambda judgement: on_manifold(judgement.indices[0]) is not Agreement.DISAGREES,
    }
    for index in wrong.keys() - kinds.keys():
        if kind := next((k for k, test in tests.items() if _tried(test, wrong[index])), None):
            kinds[index] = kind
    if "clamp" in kinds.values():
        bounds = [i for i in wrong if i not in kinds and _is_left_behind(replay, wrong[i])]
        kinds |= dict.fromkeys(bounds, "clamp")
    return kinds


def _drops_its_mask(replay: Replay) -> bool:
    """Whether backward compares tensors, and yet returns the same for any input."""
    if len(replay.points) != 1:
        return False
    ((index, point),) = replay.points.items()
    with contextlib.suppress(ReplayError):
        run = replay.run()
        before = run.operations.copy()
        run.vjp([torch.ones_like(output) for output in run.outputs])
        in_backward = {name.strip("_") for name in run.operations - before}
        # What is turned into a Python value is an assertion's, or chooses a branch.
        if in_backward.isdisjoint({"gt", "ge", "lt", "le"}) or in_backward & {"bool", "item"}:
            return False
        claim, others = replay.claim(index), (1e-4 * point, 1e4 + point.abs(), -1e4 - point.abs())
        return bool(claim.all()) and all(
            claim.equal(replay.at({index: x}).claim(index)) for x in others
        )
    return False


def _tried(test: Callable[[Judgement], bool], judgement: Judgement) -> bool:
    """A test may move an input out of the forward's domain."""
    with contextlib.suppress(ReplayError):
        return test(judgement)
    return False


def _of_steps(
    replay: Replay, judgements: Sequence[Judgement], wrong: dict[int, Judgement]
) -> dict[int, str]:
    is_constant = all(j.comparison is not None and j.comparison.is_flat for j in judgements)
    jumps = functools.cache(lambda index: jump_in(replay, index) is not None)
    if not (is_constant or any(_lacks_slope(replay, j) and jumps(i) for i, j in wrong.items())):
        return {}

    def is_explained(judgement: Judgement) -> bool:
        comparison, (index,) = judgement.comparison, judgement.indices
        assert comparison is not None
        if _is_left_behind(replay, judgement):
            return True
        first, second = (each[index] for each in comparison.vjps[:2])
        if first is None or second is None or not any(comparison.claimed):
            return _is_codebook(replay, index) or _is_unreached_bound(replay, index)
        if torch.equal(first.to_dense(), second.to_dense()):
            return sum(replay.output_sizes()) == 1  # It ignores the incoming gradient.
        if jumps(index):
            return estimators.is_estimator(replay, judgement)
        return comparison.is_flat or estimators.is_excused_beside_jumps(replay, judgement)

    return {index: "step" for index, each in wrong.items() if _tried(is_explained, each)}


def _lacks_slope(replay: Replay, judgement: Judgement) -> bool:
    """Whether backward claims a slope that forward lacks.

    A quantiser that takes its scale from the data has a slope too, by way of that scale.
    """
    comparison = judgement.comparison
    assert comparison is not None
    if judgement.factor is not None:
        return False
    if estimators.passes_through(judgement) or rounds_visibly(replay):
        return True
    is_flatter = comparison.size < tolerances.MOSTLY_FLAT * rms(comparison.claimed)
    return is_flatter and not estimators.is_mostly_smooth(replay, judgement)


def _is_left_behind(replay: Replay, judgement: Judgement) -> bool:
    """A scale or a bound that is slowed down or, being no weight, is taken as a constant."""
    (index,) = judgement.indices
    is_constant = not (replay.claim(index).any() or replay.call.inputs[index].is_parameter)
    is_scale = estimators.is_scale(replay, index)
    return is_scale and (is_constant or estimators.is_slowed_scale(replay, judgement))


def _is_codebook(replay: Replay, index: int) -> bool:
    """The output is picked from this weight, which a loss term or an average of its own trains."""
    codes, outputs = replay.points[index], replay.run().outputs
    return codes.dim() > 1 and bool(torch.isin(as_real(outputs[0]), as_real(codes)).all())


def _is_unreached_bound(replay: Replay, index: int) -> bool:
    """A quantiser's clipping level, as in PACT, which learns only from the values beyond it."""
    if not estimators.is_scale(replay, index):
        return False
    bound = float(replay.points[index].abs().max())
    peaks = {i: float(point.abs().max()) for i, point in replay.points.items() if i != index}
    larger = replay.at({i: replay.points[i] * (4 * bound / peaks[i]) for i in peaks if peaks[i]})
    if not larger.claim(index).any():
        return False
    return estimators.is_estimator(larger, judge(larger, index, thorough=False))


def _is_guarded(replay: Replay, judgement: Judgement) -> bool:
    """Whether the backward is right once the epsilons that only it uses are taken out."""
    function, (index,) = judgement.function, judgement.indices
    unguarded = replay.at(function.points)
    unguarded.drops_guards = ("forward", "backward")
    if judge(unguarded, index, thorough=False).result is Agreement.BOTH_ZERO:
        return True  # As in normalising one element: the epsilon is all that gives it a slope.
    if not 0 <= (judgement.factor or 0.0) < 1:
        return False  # A guard only damps.
    if norm((flatten(unguarded.run().outputs) - function.centre()).nan_to_num()) > 0:
        unguarded.drops_guards = ("backward",)
    if not distance(unguarded.claim(index), function.claim(index)):
        return False
    return judge(unguarded, index).result is Agreement.AGREES
