"""The settings under which a formula is tried, since the source does not give shapes or ranges."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradlint.static.derive import roles
from gradlint.static.derive.bounds import put_in_order
from gradlint.static.derive.domains import moved_into
from gradlint.static.derive.evaluate import Point
from gradlint.static.derive.problem import Problem
from gradlint.static.derive.shapes import transpose
from gradlint.static.derive.tensor import Misfit, Shape, Tensor, pointwise
from gradlint.static.terms import Term, subterms

DOMAINS = ("signed", "positive", "unit")
"""Tried in this order, until the formulas are finite."""
_DATA_KINDS: tuple[str, ...] = ("real", "mask", "signs", "simplex", "classes")
MAX_ASSIGNMENTS = 130
_MAX_ELEMENTS = 130

# A form has one character for each dimension: "n" for the trial's size, "w" for three times that,
# or a digit. Each tensor takes each form of a family in turn.
_PLAIN = ("nn", "n", "", "nnn", "n1")
_IMAGES = ("nnnn", "n", "nn", "nnn", "")
_EVEN_IMAGES = ("22nn", "2", "nn", "")
_VOLUMES = ("nnnnn", "n", "")
_DEPTHWISE = ("nnn", "n1n", "nnnn", "n1nn", "n")
_ONE_CHANNEL = ("n1n", "n1nn", "n", "1n", "")


@dataclass(frozen=True)
class SamplePoint:
    forms: tuple[str, ...]
    data_kind: str
    options: tuple[float, ...]
    domains: tuple[tuple[str, ...], ...]
    """For each tensor."""
    size: int = 3

    def shapes(self) -> list[Shape]:
        sizes = {"n": self.size, "w": 3 * self.size}
        return [tuple(sizes.get(each) or int(each) for each in form) for form in self.forms]


class Misfits:
    """The trials that are known not to fit. One misfit rules out every trial that agrees with it
    on the inputs that caused it, which spares most assignments of shapes to many tensors."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._known: dict[frozenset[Term], set[Hashable]] = {}
        self._data = set(problem.data)

    def add(self, trial: SamplePoint, misfit: Misfit) -> None:
        problem = self._problem
        causes = frozenset(t for t in subterms(misfit.args) if t.op in ("input", "grad"))
        # The shape of an incoming gradient follows from all the inputs.
        if not causes or any(leaf.op == "grad" for leaf in causes):
            causes = frozenset((*problem.tensors, *problem.options))
        self._known.setdefault(causes, set()).add(self._part(trial, causes))

    def __contains__(self, trial: SamplePoint) -> bool:
        return any(self._part(trial, causes) in parts for causes, parts in self._known.items())

    def _part(self, trial: SamplePoint, causes: frozenset[Term]) -> Hashable:
        problem = self._problem
        tensors = zip(problem.tensors, trial.forms, trial.domains, strict=True)
        options = zip(problem.options, trial.options, strict=True)
        return (
            trial.size,
            None if causes.isdisjoint(self._data) else trial.data_kind,
            *[each for each in (*tensors, *options) if each[0] in causes],
        )


def rounds(problem: Problem) -> Iterator[Iterator[SamplePoint]]:
    """The trials, in groups. A later group is only for code that no earlier one fits, since small
    sizes and special matrices make some wrong formulas right."""
    sizes = roles.sizes_implied(problem.forward | problem.backward)
    # A dimension that an option splits into groups must be large enough to hold them.
    reshapes = [term for term in problem.forward if term.op in ("view", "reshape")]
    splits = any(arg in problem.options for term in reshapes for arg in term.args)
    first = [(_PLAIN, size) for size in (3, *sizes)] + [(("nw", "nnw"), 3)] * splits
    if roles.depends_on_rank(problem.forward | problem.backward) and not problem.domains:
        first.append((_IMAGES, 3))
    yield _trials(problem, first)
    if problem.is_matrix_function:
        for leaf in (leaf for leaf in problem.tensors if leaf not in problem.domains):
            definite = problem.domains | {leaf: ("positive-definite",)}
            yield _trials(replace(problem, domains=definite), first)
    if problem.counts:
        yield _trials(problem, first, count=1)
    later = [
        (_PLAIN, 4),
        (_IMAGES, 3),
        (_EVEN_IMAGES, 4),
        (_PLAIN, 2),
        (_ONE_CHANNEL, 4),
        (_IMAGES, 2),
        (_VOLUMES, 2),
    ]
    if any(term.op.startswith("conv") for term in problem.forward):
        later.insert(0, (_DEPTHWISE, 3))
    for family in later:
        if family not in first:
            yield _trials(problem, [family])


def _trials(
    problem: Problem, families: Sequence[tuple[tuple[str, ...], int]], count: int = 2
) -> Iterator[SamplePoint]:
    """`count` is the value of the options that count elements, such as a stride."""
    total = len(problem.options)
    # Fractions suit rates and probabilities; integers suit exponents and sizes.
    fractions = [0.37 + 0.53 * index / total for index in range(total)]
    option_sets = dict.fromkeys(
        tuple(
            count if each in problem.counts else v
            for each, v in zip(problem.options, values, strict=True)
        )
        for values in (fractions, range(3, 3 + total))
    )
    kinds = _DATA_KINDS if problem.data else _DATA_KINDS[:1]
    if problem.has_distinct_indices:
        kinds = (*kinds[:-1], "distinct")
    kinds += ("symmetric",) * problem.is_quadratic_form
    settings = list(itertools.product(kinds, option_sets, problem.readings))
    for choices, size in families:
        choices = tuple(form for form in choices if size ** form.count("n") <= _MAX_ELEMENTS)
        if problem.rerun:  # Along a dimension of size 1, a loop hands nothing on.
            choices = tuple(form for form in choices if form != "n1")
        most = MAX_ASSIGNMENTS if size == 3 else MAX_ASSIGNMENTS // 4
        while len(choices) ** len(problem.tensors) > most:
            choices = choices[:-1]
        for forms in itertools.product(choices, repeat=len(problem.tensors)):
            # The plain family has the assignments without an image.
            if choices[0] != "nnnn" or choices[0] in forms:
                for kind, options, domains in settings:
                    yield SamplePoint(forms, kind, options, domains, size)


def unrolled(problem: Problem, trial: SamplePoint) -> Problem:
    """The problem with its loops written out for the trial's sizes, if it has any."""
    if problem.rerun is None:
        return problem
    if trial not in problem.unrolled:
        problem.unrolled[trial] = None
        leaves = draw(problem, trial, "unit", random.Random(0), 1)
        # What can be evaluated as it stands shows most misfits, for less work.
        point = Point(leaves)
        for term in problem.known_terms:
            point(term)
        problem.unrolled[trial] = problem.along(problem.rerun(problem.path, leaves))
    if (found := problem.unrolled[trial]) is None:
        raise Misfit
    return found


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
        if leaf in problem.numbers and kind in ("classes", "distinct") and not shape:
            values[leaf] = 1
    if pairs := problem.bounds:
        free = [leaf for leaf in problem.tensors if leaf not in problem.domains]
        is_real = trial.data_kind == "real"
        put_in_order(values, pairs, [leaf for leaf in free if is_real or leaf not in problem.data])
    return values


def sample(shape: Shape, kind: str, rng: random.Random, spread: float = 1) -> Tensor:
    count, row = math.prod(shape), shape[-1] if shape else 1
    if kind in ("mask", "signs", "classes"):
        choices = {"mask": (0, 1), "signs": (-1, 1), "classes": (0, 1, 2)}[kind]
        # A single number takes another value at each spread, or it might be 1 at every point.
        drawn = [rng.choice(choices) for _ in range(count)] if count > 1 else [choices[spread == 1]]
        return Tensor(shape, list(map(float, drawn)), kind == "mask")
    if kind == "distinct":
        data = [float(each) for _ in range(count // row) for each in rng.sample(range(row), row)]
        return Tensor(shape, data)
    if kind == "simplex" and row == 1:
        raise Misfit
    if kind in ("unit", "simplex"):
        data = [rng.uniform(0.1, 0.9) for _ in range(count)]
        if kind == "simplex":
            totals = [sum(data[start : start + row]) for start in range(0, count, row)]
            data = [number / totals[index // row] for index, number in enumerate(data)]
        return Tensor(shape, data)
    signs = (1,) if kind == "positive" else (1, -1)
    return Tensor(shape, [rng.choice(signs) * rng.uniform(0.15, 2) * spread for _ in range(count)])
