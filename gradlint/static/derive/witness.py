"""A point at which a wrong gradient can be checked by hand: few numbers, round, and all stated."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradlint.static.derive.domains import along
from gradlint.static.derive.evaluate import STEP, Point
from gradlint.static.derive.measure import require_conditions
from gradlint.static.derive.problem import Problem
from gradlint.static.derive.tensor import Misfit, OutOfReach, Tensor, as_tensor, filled, sum_to
from gradlint.static.derive.trials import DOMAINS, SamplePoint, draw, unrolled
from gradlint.static.terms import Term, subterms

_MAX_NUMBERS = 24
_MAX_TRIALS = 40
# Four digits are shown, and the difference must be plain in them.
_VISIBLE = 5e-3


@dataclass(frozen=True)
class Witness:
    """Tensors are nested lists, or plain numbers if they have no dimension."""

    inputs: dict[str, Any]
    incoming: list[Any]
    """One for each output."""
    got: Any
    expected: Any
    worst: tuple[float, float, float]
    """The input, the gradient and the derivative, at the element where they differ most."""

    def __str__(self) -> str:
        point = ", ".join(f"{name}={_shown(value)}" for name, value in self.inputs.items())
        noun = "an incoming gradient" if len(self.incoming) == 1 else "incoming gradients"
        return (
            f"at {point}, with {noun} of {' and '.join(map(_shown, self.incoming))}, "
            f"it is {_shown(self.got)}, and should be {_shown(self.expected)}"
        )


def find_witness(problem: Problem, failed: Sequence[SamplePoint]) -> Witness | None:
    """None if no point is small enough to state, or if the result depends on more than a point."""
    outputs = problem.path.outputs
    if any(term.op == "rand_like" for term in problem.forward | problem.backward):
        return None
    if outputs is None or len(outputs.terms) != len(problem.outputs):
        return None
    for trial in _small_trials(problem, failed):
        rng = random.Random(0)
        for domain, spread in itertools.product(DOMAINS, (1, 1, 4)):
            with contextlib.suppress(Misfit, OutOfReach, RecursionError):
                leaves = {
                    leaf: _rounded(value, domain, leaf in problem.domains or leaf in problem.data)
                    for leaf, value in draw(problem, trial, domain, rng, spread).items()
                }
                if witness := _witness_at(unrolled(problem, trial), trial, leaves):
                    return witness
    return None


def _small_trials(whole: Problem, failed: Sequence[SamplePoint]) -> list[SamplePoint]:
    def count(trial: SamplePoint) -> int:
        return sum(map(math.prod, trial.shapes()))

    def fits(trial: SamplePoint) -> bool:
        try:
            problem = unrolled(whole, trial)
            gradients = problem.path.gradients.terms if problem.path.gradients else []
            point = Point(draw(problem, trial, "unit", random.Random(0), 1))
            for index, term in problem.outputs.items():
                point.values[problem.incoming[index]] = filled(as_tensor(point(term)).shape, 1.0)
            point(problem.gradient)
            # Autograd refuses the whole call if another input's gradient has the wrong shape.
            for given, term in zip(problem.path.inputs, gradients, strict=False):
                if given.born in problem.tensors and term.sources:
                    with contextlib.suppress(OutOfReach):
                        sum_to(as_tensor(point(term)), as_tensor(point(given.born)).shape)
        except (Misfit, OutOfReach, RecursionError):
            return False
        return True

    sized = [
        replace(trial, size=size, options=tuple(round(each, 1) for each in trial.options))
        for trial in failed
        for size in sorted({2, trial.size})
    ]
    small = sorted((trial for trial in sized if count(trial) <= _MAX_NUMBERS), key=count)
    return list(itertools.islice(filter(fits, small), _MAX_TRIALS))


def _rounded(value: Any, domain: str, is_constrained: bool) -> Any:
    """Rounding may take a constrained tensor out of its domain, so that keeps more digits."""
    if not isinstance(value, Tensor):
        return value
    grid = 1000 if is_constrained else 10 if domain == "unit" else 2
    return value._replace(data=[round(n * grid) / grid or (0.5 * (n != 0)) for n in value.data])


def _witness_at(problem: Problem, trial: SamplePoint, leaves: dict[Term, Any]) -> Witness | None:
    start, value = Point(leaves), leaves[problem.wanted]
    require_conditions(problem, start, on_gradients=False)
    outputs = [as_tensor(start(term)) for term in problem.outputs.values()]
    if sum(len(output.data) for output in outputs) > _MAX_NUMBERS:
        return None
    slopes = _slopes(problem, start, value)
    within = trial.domains[problem.tensors.index(problem.wanted)]
    for place, weight, incoming in _one_hot(outputs):
        given = {problem.incoming[i]: g for i, g in zip(problem.outputs, incoming, strict=True)}
        point = Point(start.values | given)
        require_conditions(problem, point, on_gradients=True)
        got = sum_to(as_tensor(point(problem.gradient)), value.shape).data
        true = [weight * row[place] for row in slopes]
        size = max(map(abs, got + true))
        if not all(map(math.isfinite, got)) or max(map(abs, true)) < 1e-3:
            continue
        if math.dist(along(within, value, got), along(within, value, true)) > _VISIBLE * size:
            got, true = ([_four_digits(n, size) for n in side] for side in (got, true))
            return Witness(
                _stated(problem, leaves),
                [_nested(each) for each in incoming],
                _nested(Tensor(value.shape, got)),
                _nested(Tensor(value.shape, true)),
                max(zip(value.data, got, true, strict=True), key=lambda e: abs(e[1] - e[2])),
            )
    return None


def _slopes(problem: Problem, point: Point, value: Tensor) -> list[list[float]]:
    """For each element of the input, those of all outputs. Round numbers often lie on a kink,
    where there is no derivative to state: that is a Misfit."""

    def moved(element: int, step: float) -> list[float]:
        data = [number + step * (index == element) for index, number in enumerate(value.data)]
        there = point.moved(problem.wanted, Tensor(value.shape, data))
        require_conditions(problem, there, on_gradients=False)
        return [n for term in problem.outputs.values() for n in as_tensor(there(term)).data]

    here, rows = moved(0, 0.0), []
    for element in range(len(value.data)):
        above, below = moved(element, STEP), moved(element, -STEP)
        if not len(above) == len(below) == len(here):
            raise Misfit
        sides = [
            ((a - h) / STEP, (h - b) / STEP) for a, h, b in zip(above, here, below, strict=True)
        ]
        if not all(
            math.isfinite(a) and math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-4) for a, b in sides
        ):
            raise Misfit
        rows.append([(a + b) / 2 for a, b in sides])
    return rows


def _one_hot(outputs: list[Tensor]) -> Iterator[tuple[int, float, list[Tensor]]]:
    """Incoming gradients with one element set. A 1 hides some faults, such as a square or `abs`."""
    count = sum(len(output.data) for output in outputs)
    for weight, place in itertools.product((1.0, -2.0), range(count)):
        flat = iter([weight if index == place else 0.0 for index in range(count)])
        yield place, weight, [Tensor(o.shape, [next(flat) for _ in o.data]) for o in outputs]


def _stated(problem: Problem, leaves: dict[Term, Any]) -> dict[str, Any]:
    """The inputs that the formulas read, and the flags that lead to them."""
    flags = {t: True for t, holds in problem.path.decisions.items() if t.op == "input" and holds}
    read = problem.forward | problem.backward | set(subterms(problem.path.decisions))
    values = flags | {
        leaf: v for leaf, v in leaves.items() if leaf in read or leaf is problem.wanted
    }
    return {name: _nested(values[leaf]) for leaf, name in problem.names.items() if leaf in values}


def _four_digits(number: float, size: float) -> float:
    return 0.0 if abs(number) < 1e-6 * size else float(f"{number:.4g}")


def _nested(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    rows: list[Any] = [bool(n) for n in value.data] if value.is_mask else list(value.data)
    for length in reversed(value.shape):
        rows = [rows[start : start + length] for start in range(0, len(rows), length or 1)]
    return rows[0] if rows else []


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.10g}" if isinstance(value, float) else repr(value)
