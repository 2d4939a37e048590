"""The settings under which a formula is tried, since the source does not give shapes or ranges."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradlint.static.derive.bounds import put_in_order
from gradlint.static.derive.domains import moved_into
from gradlint.static.derive.problem import Problem
from gradlint.static.derive.shapes import transpose
from gradlint.static.derive.tensor import Shape, Tensor, pointwise
from gradlint.static.terms import Term

DOMAINS = ("signed", "positive", "unit")
"""Tried in this order, until the formulas are finite."""
_DATA_KINDS: tuple[str, ...] = ("real", "mask", "signs", "simplex", "classes")
_COLUMN, _WIDE = -1, -2
_RANKS: tuple[int, ...] = (2, 1, 0, 3, _COLUMN)
MAX_ASSIGNMENTS = 130


@dataclass(frozen=True)
class SamplePoint:
    ranks: tuple[int, ...]
    data_kind: str
    options: tuple[float, ...]
    domains: tuple[tuple[str, ...], ...]
    """The declared ones, for each tensor."""
    size: int = 3

    def shapes(self) -> list[Shape]:
        special = {_COLUMN: (self.size, 1), _WIDE: (self.size, 3 * self.size)}
        return [special.get(rank, (self.size,) * rank) for rank in self.ranks]


def trials(problem: Problem) -> Iterator[SamplePoint]:
    count = len(problem.options)
    # Fractions suit rates and probabilities; integers suit counts, exponents and sizes.
    fractions = tuple(0.37 + 0.53 * index / count for index in range(count))
    option_sets = dict.fromkeys((fractions, tuple(range(3, 3 + count))))
    kinds = _DATA_KINDS if problem.data else _DATA_KINDS[:1]
    kinds += ("symmetric",) * problem.is_quadratic_form
    # A dimension that an option splits into groups must be large enough to hold them.
    reshapes = [term for term in problem.forward if term.op in ("view", "reshape")]
    splits = any(arg in problem.options for term in reshapes for arg in term.args)
    wide = [(_WIDE,) * len(problem.tensors)] * splits
    readings = problem.readings
    for ranks in (*_rank_assignments(len(problem.tensors)), *wide):
        for kind, options, domains in itertools.product(kinds, option_sets, readings):
            yield SamplePoint(ranks, kind, options, domains)


def _rank_assignments(count: int) -> Iterator[tuple[int, ...]]:
    choices = _RANKS
    while len(choices) ** count > MAX_ASSIGNMENTS:
        choices = choices[:-1]
    return itertools.product(choices, repeat=count)


def draw(
    problem: Problem, trial: SamplePoint, domain: str, rng: random.Random, spread: float
) -> dict[Term, Any]:
    """One value for each input."""
    values = problem.fixed | dict(zip(problem.options, trial.options, strict=True))
    for leaf, shape, within in zip(problem.tensors, trial.shapes(), trial.domains, strict=True):
        kind = trial.data_kind if leaf in problem.data else "real"
        tensor = sample(shape, domain if kind in ("real", "symmetric") else kind, rng, spread)
        is_square = shape[-2:] == (trial.size, trial.size)
        if trial.data_kind == "symmetric" and leaf is not problem.wanted and is_square:
            tensor = pointwise(max, (tensor, transpose(tensor, -1, -2)))
        values[leaf] = moved_into(within, tensor)
    if pairs := problem.bounds:
        free = [leaf for leaf in problem.tensors if leaf not in problem.domains]
        is_real = trial.data_kind == "real"
        put_in_order(values, pairs, [leaf for leaf in free if is_real or leaf not in problem.data])
    return values


def sample(shape: Shape, kind: str, rng: random.Random, spread: float = 1) -> Tensor:
    count, row = math.prod(shape), shape[-1] if shape else 1
    if kind in ("mask", "signs", "classes"):
        choices = {"mask": (0, 1), "signs": (-1, 1), "classes": (0, 1, 2)}[kind]
        return Tensor(shape, [float(rng.choice(choices)) for _ in range(count)], kind == "mask")
    if kind in ("unit", "simplex"):
        data = [rng.uniform(0.1, 0.9) for _ in range(count)]
        if kind == "simplex":
            totals = [sum(data[start : start + row]) for start in range(0, count, row)]
            data = [number / totals[index // row] for index, number in enumerate(data)]
        return Tensor(shape, data)
    signs = (1,) if kind == "positive" else (1, -1)
    return Tensor(shape, [rng.choice(signs) * rng.uniform(0.15, 2) * spread for _ in range(count)])
