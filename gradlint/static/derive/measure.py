"""Measures backward's gradient and the true one, by central differences, under one trial."""

from __future__ import annotations

import itertools
import math
import pickle
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gradlint.static.derive.domains import along
from gradlint.static.derive.evaluate import STEP, Point
from gradlint.static.derive.memo import DERIVATIVES, spelling
from gradlint.static.derive.problem import Problem
from gradlint.static.derive.roles import FLAT_IN_PLACES
from gradlint.static.derive.tensor import Misfit, OutOfReach, Tensor, as_tensor, filled, sum_to
from gradlint.static.derive.trials import DOMAINS, SamplePoint, draw, sample, unrolled
from gradlint.static.terms import Term, subterms

_ROUNDING = 1e-15
_ELEMENTS = 24
_MOST_MOVED, _FEW_MOVED = 27, 6
"""In a tensor of over 27 elements, only a few are moved one by one, and the rest together. The
larger number serves to show where a clamp is flat."""
# Every other point lies further out, to meet both sides of a clamp.
_SPREADS = (1, 4)


class _NotFinite(Exception):
    pass


@dataclass
class Samples:
    got: list[float] = field(default_factory=list)
    true: list[float] = field(default_factory=list)
    rest: list[tuple[float, float]] = field(default_factory=list)
    """Got and true, along a direction that moves all the other elements of a large tensor."""
    has_own_shape: bool = True
    """Backward returns the input's very shape, and leaves nothing for autograd to sum."""
    is_identity: bool = True
    """Each output is one of the inputs, as it came."""
    noise: float = 0.0
    """A bound on the rounding error in `true`."""

    def gap(self, factor: float = 1) -> float:
        """How far `got` is from `factor * true`, relative to the larger of the two."""
        got, true = self._with_rest()
        expected = [factor * number for number in true]
        size = max(math.hypot(*expected), math.hypot(*got))
        distance = math.dist(got, expected) - abs(factor) * self.noise
        return distance / size if distance > 0 else 0.0

    @property
    def has_slope(self) -> bool:
        return any(self._with_rest()[1])

    @property
    def is_flat(self) -> bool:
        """Both gradients are zero at every point, which says nothing."""
        return not any(map(any, self._with_rest()))

    @property
    def factor(self) -> float | None:
        """The constant ratio of `got` to `true`, if there is one."""
        got, true = self._with_rest()
        size = math.hypot(*true)
        if size <= 10 * self.noise or sum(map(bool, true)) < 3:
            return None
        best = sum(g * (t / size) for g, t in zip(got, true, strict=True)) / size
        return best if self.gap(best) < 1e-4 else None

    def _with_rest(self) -> tuple[list[float], list[float]]:
        return self.got + [got for got, _ in self.rest], self.true + [true for _, true in self.rest]


def measure(
    problem: Problem, trial: SamplePoint, zeroed: Iterable[Term] = (), *, is_rough: bool = False
) -> Samples:
    """Raises Misfit if the formulas cannot be meant for the trial. A rough measure moves all
    elements at once: it shows whether there is a gap, and not where."""
    within = trial.domains[problem.tensors.index(problem.wanted)]
    size = math.prod(trial.shapes()[problem.tensors.index(problem.wanted)])
    problem = unrolled(problem, trial)
    for domain in DOMAINS:
        rng, result, count = random.Random(0), Samples(), 0
        try:
            while (count * size if is_rough else len(result.true)) < _ELEMENTS or count < len(
                _SPREADS
            ):
                leaves = draw(problem, trial, domain, rng, _SPREADS[count % len(_SPREADS)])
                _add_point(
                    problem, leaves | dict.fromkeys(zeroed, 0.0), rng, result, within, is_rough
                )
                count += 1
        except _NotFinite:
            continue
        return result
    raise Misfit


def require_conditions(problem: Problem, point: Point, *, on_gradients: bool) -> None:
    """Rejects a trial that does not take this path.

    Conditions on the inputs alone are tested before forward is evaluated.
    """
    for condition, holds in problem.conditions.items():
        if on_gradients == any(term.op == "grad" for term in subterms([condition])):
            outcome = point(condition)
            if bool(all(outcome.data) if isinstance(outcome, Tensor) else outcome) != holds:
                raise Misfit(condition)


def _add_point(
    problem: Problem,
    leaves: dict[Term, Any],
    rng: random.Random,
    result: Samples,
    within: tuple[str, ...],
    is_rough: bool,
) -> None:
    point = Point(leaves)
    require_conditions(problem, point, on_gradients=False)
    outputs = {index: as_tensor(point(term)) for index, term in problem.outputs.items()}
    weights = {index: sample(output.shape, "signed", rng) for index, output in outputs.items()}
    value: Tensor = leaves[problem.wanted]
    if problem.is_forward_mode:
        got = _by_tangents(problem, point, weights[0])
    else:
        point.values |= {problem.incoming[index]: weight for index, weight in weights.items()}
        require_conditions(problem, point, on_gradients=True)
        returned = as_tensor(point(problem.gradient))
        got = sum_to(returned, value.shape).data
        result.has_own_shape &= returned.shape == value.shape
    if complex in map(type, itertools.chain(got, *(each.data for each in outputs.values()))):
        raise OutOfReach("a complex result")
    if within:
        singly = len(value.data)
    elif is_rough:
        singly = 0
    else:
        is_clamped = any(term.op in FLAT_IN_PLACES for term in problem.forward)
        singly = _MOST_MOVED if is_clamped or len(value.data) <= _MOST_MOVED else _FEW_MOVED
    directions = _directions(len(value.data), singly, rng)
    got = [sum(got[element] * step for element, step in each.items()) for each in directions]

    flat_weights = [number for weight in weights.values() for number in weight.data]
    true, noise = DERIVATIVES.recall(
        lambda: (
            spelling([problem.wanted], problem.outputs.values(), leaves, problem.held),
            pickle.dumps((list(leaves.values()), flat_weights, directions)),
        ),
        lambda: _differences(problem, point, value, flat_weights, directions),
    )
    if not all(map(math.isfinite, got + true)):
        raise _NotFinite
    result.noise += noise
    if len(directions) < len(value.data):
        result.rest.append((got[-1], true[-1]))
        got, true = got[:-1], true[:-1]
    result.got += along(within, value, got)
    result.true += along(within, value, true)
    inputs = [as_tensor(leaves[leaf]).data for leaf in problem.tensors]
    result.is_identity &= all(output.data in inputs for output in outputs.values())


def _directions(count: int, singly: int, rng: random.Random) -> list[dict[int, float]]:
    """Each as the elements that it moves, and how far: some one by one, and then all the rest."""
    if count <= singly + 1:
        return [{element: 1.0} for element in range(count)]
    elements = rng.sample(range(count), count)
    rest = {element: rng.uniform(0.3, 1) for element in elements[singly:]}
    return [*({element: 1.0} for element in elements[:singly]), rest]


def ignores_last_component(problem: Problem, trial: SamplePoint) -> bool:
    """Whether backward never reads the last entry of each row of the incoming gradient."""
    rng, ((index, output), *_) = random.Random(0), problem.outputs.items()
    point = Point(draw(problem, trial, "unit", rng, 1))
    for each, term in problem.outputs.items():
        point.values[problem.incoming[each]] = sample(as_tensor(point(term)).shape, "unit", rng)
    incoming, width = point(problem.incoming[index]), as_tensor(point(output)).shape[-1]
    data = [n * (place % width < width - 1) for place, n in enumerate(incoming.data)]
    there = point.moved(problem.incoming[index], incoming._replace(data=data))
    return bool(there(problem.gradient) == point(problem.gradient))


def _by_tangents(problem: Problem, point: Point, weight: Tensor) -> list[float]:
    """The gradient that `jvp` implies, from a tangent on one element after another."""
    for tangent, given in zip(problem.incoming, problem.path.inputs, strict=True):
        primal = point.values.get(given.born)
        point.values[tangent] = filled(primal.shape, 0.0) if isinstance(primal, Tensor) else 0.0
    tangent, (shape, data, _) = problem.incoming[problem.slot], point.values[problem.wanted]
    got = []
    for element in range(len(data)):
        unit = Tensor(shape, [float(index == element) for index in range(len(data))])
        there = point.moved(tangent, unit)
        require_conditions(problem, there, on_gradients=True)
        if (pushed := as_tensor(there(problem.gradient))).shape != weight.shape:
            raise Misfit
        got.append(sum(w * number for w, number in zip(weight.data, pushed.data, strict=True)))
    return got


def _differences(
    problem: Problem,
    point: Point,
    value: Tensor,
    weights: list[float],
    directions: list[dict[int, float]],
) -> tuple[list[float], float]:
    """The true gradient of the weighted outputs, and a bound on its rounding error."""

    def moved(direction: dict[int, float], step: float) -> list[float]:
        data = list(value.data)
        for element, share in direction.items():
            data[element] += step * share
        there = point.moved(problem.wanted, Tensor(value.shape, data), problem.held)
        return [n for term in problem.outputs.values() for n in as_tensor(there(term)).data]

    true = []
    for direction in directions:
        above, below = moved(direction, STEP), moved(direction, -STEP)
        if not len(above) == len(below) == len(weights):
            raise Misfit
        change = sum(w * (a - b) for w, a, b in zip(weights, above, below, strict=True))
        true.append(change / (2 * STEP))
    if not any(true):
        return true, 0.0
    return true, _ROUNDING * max(map(abs, above), default=0) * len(above) / STEP
