"""Measures backward's gradient and the true one, by central differences, under one trial."""

from __future__ import annotations

import math
import pickle
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gradlint.static.derive.domains import along
from gradlint.static.derive.evaluate import Point
from gradlint.static.derive.memo import DERIVATIVES, spelling
from gradlint.static.derive.problem import Problem
from gradlint.static.derive.tensor import Misfit, Tensor, as_tensor, filled, sum_to
from gradlint.static.derive.trials import DOMAINS, SamplePoint, draw, sample
from gradlint.static.terms import Term, subterms

_STEP = 1e-6
_ROUNDING = 1e-15
_ELEMENTS = 24
# Every other point lies further out, to meet both sides of a clamp.
_SPREADS = (1, 4)


class _NotFinite(Exception):
    pass


@dataclass
class Samples:
    got: list[float] = field(default_factory=list)
    true: list[float] = field(default_factory=list)
    at: list[float] = field(default_factory=list)
    """The input's value at each element."""
    is_identity: bool = True
    """Each output is one of the inputs, as it came."""
    noise: float = 0.0
    """A bound on the rounding error in `true`."""

    def gap(self, factor: float = 1) -> float:
        """How far `got` is from `factor * true`, relative to the larger of the two."""
        expected = [factor * number for number in self.true]
        size = max(math.hypot(*expected), math.hypot(*self.got))
        distance = math.dist(self.got, expected) - abs(factor) * self.noise
        return distance / size if distance > 0 else 0.0

    @property
    def factor(self) -> float | None:
        """The constant ratio of `got` to `true`, if there is one."""
        size = math.hypot(*self.true)
        if size <= 10 * self.noise or sum(map(bool, self.true)) < 3:
            return None
        best = sum(g * (t / size) for g, t in zip(self.got, self.true, strict=True)) / size
        return best if self.gap(best) < 1e-4 else None


def measure(problem: Problem, trial: SamplePoint, zeroed: Iterable[Term] = ()) -> Samples:
    """Raises Misfit if the formulas cannot be meant for the trial."""
    within = trial.domains[problem.tensors.index(problem.wanted)]
    for domain in DOMAINS:
        rng, result, count = random.Random(0), Samples(), 0
        try:
            while len(result.true) < _ELEMENTS or count < len(_SPREADS):
                leaves = draw(problem, trial, domain, rng, _SPREADS[count % len(_SPREADS)])
                _add_point(problem, leaves | dict.fromkeys(zeroed, 0.0), rng, result, within)
                count += 1
        except _NotFinite:
            continue
        return result
    raise Misfit


def require_conditions(problem: Problem, point: Point, *, on_gradients: bool) -> None:
    """Those on the inputs alone can reject a trial before forward is evaluated."""
    for condition, holds in problem.conditions.items():
        if on_gradients == any(term.op == "grad" for term in subterms([condition])):
            outcome = point(condition)
            if bool(all(outcome.data) if isinstance(outcome, Tensor) else outcome) != holds:
                raise Misfit


def _add_point(
    problem: Problem,
    leaves: dict[Term, Any],
    rng: random.Random,
    result: Samples,
    within: tuple[str, ...],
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
        got = sum_to(as_tensor(point(problem.gradient)), value.shape).data

    flat_weights = [number for weight in weights.values() for number in weight.data]
    true, noise = DERIVATIVES.recall(
        lambda: (
            spelling([problem.wanted], problem.outputs.values(), leaves),
            pickle.dumps((list(leaves.values()), flat_weights)),
        ),
        lambda: _differences(problem, point, value, flat_weights),
    )
    if not all(map(math.isfinite, got + true)):
        raise _NotFinite
    result.noise += noise
    result.got += along(within, value, got)
    result.true += along(within, value, true)
    result.at += value.data
    inputs = [leaves[leaf].data for leaf in problem.tensors]
    result.is_identity &= all(output.data in inputs for output in outputs.values())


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
    problem: Problem, point: Point, value: Tensor, weights: list[float]
) -> tuple[list[float], float]:
    """The true gradient of the weighted outputs, and a bound on its rounding error."""

    def moved(element: int, step: float) -> list[float]:
        data = list(value.data)
        data[element] += step
        there = point.moved(problem.wanted, Tensor(value.shape, data))
        return [n for term in problem.outputs.values() for n in as_tensor(there(term)).data]

    true = []
    for element in range(len(value.data)):
        above, below = moved(element, _STEP), moved(element, -_STEP)
        if not len(above) == len(below) == len(weights):
            raise Misfit
        change = sum(w * (a - b) for w, a, b in zip(weights, above, below, strict=True))
        true.append(change / (2 * _STEP))
    if not any(true):
        return true, 0.0
    return true, _ROUNDING * max(map(abs, above), default=0) * len(above) / _STEP
