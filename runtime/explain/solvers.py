"""Tells a gap that a solver leaves, by stopping early or starting warm, from a wrong formula."""

from __future__ import annotations

import contextlib
import dataclasses
import math

import torch
from torch import Tensor

from gradlint.runtime.explain.approximation import gap_of, is_diffuse, leniently
from gradlint.runtime.internals.trees import replace_leaves
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude
from gradlint.runtime.numerics.differentiable import Differentiable, Gradients, Points
from gradlint.runtime.numerics.formula import judge, judge_by_lines
from gradlint.runtime.numerics.judgement import Agreement, Judgement
from gradlint.runtime.numerics.vectors import flatten
from gradlint.runtime.replay.replay import Replay, ReplayError

_LEAST_ITERATIONS = 5
_MOST_RESTARTS = 60
_FAR = 2**-2


def resolution_of_solver(replay: Replay, judgement: Judgement) -> float | None:
    """How finely a solver's gradient is right, though small steps disagree. None if it is not.

    Small steps see the slope of the iterations that happened to run, and after a warm start
    hardly any do. A long step makes the solver converge afresh, and rests on its values alone.
    """
    (index,), gap = judgement.indices, gap_of(judgement)
    with contextlib.suppress(ReplayError):
        if gap <= tolerances.APPROXIMATE:
            return 2 * gap if _closes_when_tightened(replay, judgement) else None
        afar = replay.at(replay.moved({index: replay.direction(index, seed=15)}, _FAR))
        if _reads_of(afar) >= max(_LEAST_ITERATIONS, _reads_of(replay) + 1):
            function = replay.at({})
            function.needs_long_steps = True
            again = judge_by_lines(function, index, thorough=True)
            resolution = again.resolutions.get(index, math.inf)
            return resolution if again.holds and resolution < gap else None
    return None


def is_solver_error(replay: Replay, judgement: Judgement) -> bool:
    """Whether the gap is what a solver leaves when it stops."""
    with contextlib.suppress(ReplayError):
        if gap_of(judgement) <= tolerances.LOOSE_SOLVER:
            iterates = has_stopping_rule(replay)
            if iterates and is_diffuse(replay.call, judgement, tolerances.SOLVER):
                return True
            if _closes_when_tightened(replay, judgement):
                return True
            if iterates and _closes_over_long_steps(judgement):
                return True
        return _closes_when_restarted(replay, judgement)
    return False


def has_stopping_rule(replay: Replay) -> bool:
    return _reads_of(replay) >= _LEAST_ITERATIONS


def _reads_of(replay: Replay) -> int:
    """How often forward compares a tensor with a bound, and reads the answer."""
    operations = replay.run().operations
    reads = max(operations[name] for name in ("__bool__", "__float__", "item"))
    # A loop that only looks for NaN in each row reads as often.
    return reads - sum(operations[name] for name in ("isnan", "isinf", "isfinite"))


def _closes_over_long_steps(judgement: Judgement) -> bool:
    """A solver's slope converges later than its value, and a long step rests on values alone."""
    (index,), gap = judgement.indices, gap_of(judgement)
    again = judge_by_lines(judgement.function, index, thorough=False)
    if again.holds:
        return again.resolutions.get(index, math.inf) < gap
    return not again.doubt and gap_of(again) < gap / 3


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


def _closes_when_restarted(replay: Replay, judgement: Judgement) -> bool:
    """For a forward that takes a few steps from a start that it is given, near its solution."""
    (index,), outputs = judgement.indices, replay.run().outputs
    starts = {
        start: position
        for start, item in enumerate(replay.call.inputs)
        for position, output in enumerate(outputs)
        if item.is_argument and _is_nearly(replay.value_of(start), output)
        if not (start in replay.points and replay.claim(start).any())
    }
    if not starts or replay.precision is not torch.float64:
        return False
    restarted = _Restarted(replay, starts)
    if not restarted.converges():
        return False
    # A backward that is zero throughout leaves the start as the input that matters.
    if index in starts:
        others = replay.points.keys() - starts.keys()
        return any(replay.claim(other).any() for other in others)
    return leniently(judge(restarted, index, thorough=False)) is Agreement.AGREES


def _is_nearly(start: Tensor, output: Tensor) -> bool:
    is_alike = start.shape == output.shape and start.dtype == output.dtype
    return is_alike and distance(start, output) < tolerances.LOOSE_SOLVER * magnitude(output)


class _Restarted(Differentiable):
    """The call, made again and again with its outputs as its next start."""

    def __init__(self, replay: Replay, starts: dict[int, int]) -> None:
        """`starts` gives, for each input that is a start, the output that replaces it."""
        super().__init__()
        self._replay, self._starts = replay, starts
        self.points, self.precision = replay.points, replay.precision

    def converges(self) -> bool:
        """Whether it comes back to where it is from another start, as only a solver does."""
        elsewhere = {start: 0.9 * self._replay.value_of(start) for start in self._starts}
        gap = distance(self.values(elsewhere), self.centre())
        return gap < tolerances.APPROXIMATE * magnitude(self.centre())

    def values(self, moved: Points) -> Tensor:
        for _ in range(_MOST_RESTARTS):
            outputs = [each.detach() for each in self._replay.run(moved).outputs]
            moved = {**moved, **{start: outputs[at] for start, at in self._starts.items()}}
        return flatten(outputs)

    def vjp(self, cotangent: Tensor) -> Gradients:
        return self._replay.vjp(cotangent)

    def output_sizes(self) -> list[int]:
        return self._replay.output_sizes()
