"""One path's formulas, and what each input is to them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from gradlint.core.domains import readings
from gradlint.static.derive import roles
from gradlint.static.derive.bounds import bounds_in
from gradlint.static.derive.evaluate import is_within_reach
from gradlint.static.derive.memo import spelling
from gradlint.static.paths import FunctionPaths, Path
from gradlint.static.terms import Term, subterms

_SCALAR_ANNOTATIONS = ("float", "int", "bool")
_MATRIX_PRODUCTS = ("matmul", "mm", "bmm", "mv", "dot", "linear", "einsum")
LARGEST_GUARD = 1e-2


@dataclass
class Problem:
    path: Path
    slot: int
    wanted: Term
    """The input whose gradient is judged."""
    gradient: Term
    outputs: dict[int, Term]
    """The outputs that take part; backward may ignore the gradient of an auxiliary one."""
    incoming: list[Term]
    names: dict[Term, str]
    tensors: list[Term]
    data: list[Term]
    """The tensors that get no gradient: they may be masks, labels or distributions."""
    options: list[Term]
    """The scalars that are free to take any value."""
    fixed: dict[Term, Any]
    conditions: dict[Term, bool]
    """The path's conditions that can be evaluated, and that a point must meet."""
    is_trusted: bool
    """No other condition could make the path one that never runs."""
    forward: set[Term]
    backward: set[Term]
    domains: dict[Term, tuple[str, ...]] = field(default_factory=dict)
    """As declared."""
    epsilons: list[Term] = field(default_factory=list)
    """The options that may be there only to keep a denominator or the like from zero."""
    is_forward_mode: bool = False
    """`gradient` is then the output's tangent, and `incoming` are those of the inputs."""

    @property
    def readings(self) -> list[tuple[tuple[str, ...], ...]]:
        """Each thing that the declarations can mean, as the domains of each of `tensors`."""
        return list(itertools.product(*(readings(self.domains.get(t, ())) for t in self.tensors)))

    @property
    def content(self) -> str:
        """All that its verdict depends on, and nothing of where in the source it stands."""
        tables = (self.names, self.fixed, self.conditions, self.domains)
        lists = (self.outputs.values(), self.incoming, self.tensors, self.data, self.options)
        terms = spelling([self.wanted, self.gradient], self.epsilons, *lists, *tables, *self.bounds)
        values = [list(table.values()) for table in tables]
        return repr((terms, list(self.outputs), values, self.is_forward_mode))

    @functools.cached_property
    def bounds(self) -> list[tuple[Term, Term]]:
        assert self.path.gradients
        return bounds_in(self.forward, subterms(self.path.gradients.terms))

    @property
    def has_matrix_product(self) -> bool:
        return any(term.op in _MATRIX_PRODUCTS for term in self.forward)

    @property
    def is_quadratic_form(self) -> bool:
        """Forward has `x * (A @ x)` in some form, whose matrix is usually taken to be symmetric."""
        return self.has_matrix_product and any(
            term.op in ("mul", *_MATRIX_PRODUCTS)
            and sum(self.wanted in arg.sources for arg in term.args) > 1
            and len({arg.sources for arg in term.args if arg.sources}) > 1
            for term in self.forward
        )

    @property
    def indices(self) -> set[Term]:
        """The terms that select elements of a tensor."""
        return roles.selectors(self.forward | self.backward)

    @property
    def guards(self) -> list[Term]:
        """The tiny constants that only backward adds or clamps to."""
        own = self.backward - self.forward
        operands = {arg for term in own if term.op in roles.GUARDING_OPS for arg in term.args} & own
        return [t for t in operands if type(t.data) is float and 0 < abs(t.data) <= LARGEST_GUARD]

    def with_tiny_epsilons(self) -> Problem:
        options = [each for each in self.options if each not in self.epsilons]
        fixed = self.fixed | dict.fromkeys(self.epsilons, 1e-9)
        return replace(self, options=options, fixed=fixed, epsilons=[])


def pose(function: FunctionPaths, path: Path, slot: int) -> Problem | None:
    """None if the gradient or forward is out of reach."""
    assert path.outputs and path.gradients
    gradient, results = path.gradients.terms[slot], path.outputs.terms
    if not gradient.sources or not results or len(results) != len(path.incoming):
        return None
    used = {index for term in path.gradients.terms for index in term.depends_on("grad")}
    outputs = {
        index: term
        for index, term in enumerate(results)
        if (index in used or len(results) == 1) and not path.is_none(path.incoming[index])
    }
    trained = [index for index, term in enumerate(path.gradients.terms) if term.sources]
    return _posed(function, path, slot, gradient, outputs, trained)


def pose_jvp(
    function: FunctionPaths, path: Path, slot: int, trained: Collection[int]
) -> Problem | None:
    """For a path of the forward mode. `trained` are the inputs that get a gradient."""
    assert path.outputs and path.gradients
    results, tangents = path.outputs.terms, path.gradients.terms
    if len(results) != 1 or len(tangents) != 1 or path.is_none(path.incoming[slot]):
        return None
    # Other inputs get None for a tangent, or zeros, depending on their type.
    if not set(tangents[0].depends_on("grad")).issubset(trained) or not tangents[0].sources:
        return None
    return _posed(function, path, slot, tangents[0], {0: results[0]}, trained)


def _posed(
    function: FunctionPaths,
    path: Path,
    slot: int,
    gradient: Term,
    outputs: dict[int, Term],
    trained: Collection[int],
) -> Problem | None:
    if not outputs or not is_within_reach([gradient, *outputs.values()]):
        return None
    forward, backward = set(subterms(outputs.values())), set(subterms([gradient]))
    fixed, conditions, is_trusted = _read_conditions(path)
    wanted = path.inputs[slot].born
    leaves = {wanted} | forward | backward | set(subterms(conditions))
    if wanted in fixed:
        return None
    problem = Problem(
        path, slot, wanted, gradient, outputs, [value.born for value in path.incoming],
        {}, [], [], [], fixed, conditions, is_trusted, forward, backward,
    )  # fmt: skip
    problem.is_forward_mode, domains = function.is_forward_mode, dict(function.intent.domains)
    terms = forward | backward
    selectors = {leaf for term in roles.selectors(terms) for leaf in roles.carried(term)}
    dimensions = roles.dimensions(terms)
    for index, (value, declared) in enumerate(zip(path.inputs, function.inputs, strict=True)):
        leaf, name = value.born, declared.name
        problem.names[leaf] = name
        if leaf not in leaves or leaf in fixed:
            continue
        if within := (*domains.get(name, ()), *domains.get(str(index), ())):
            problem.domains[leaf] = within
        is_shaped = not set(within).issubset(["positive"])
        if index in trained:
            problem.tensors.append(leaf)
        elif declared.annotation not in _SCALAR_ANNOTATIONS and (
            value.is_tensor or is_shaped or (leaf in selectors and leaf not in dimensions)
        ):
            problem.tensors.append(leaf)
            problem.data.append(leaf)
        elif leaf in dimensions:
            fixed[leaf] = -1
        else:
            problem.options.append(leaf)
            if roles.is_epsilon(leaf, terms) and all(
                number <= LARGEST_GUARD for number in function.numbers_given(index)
            ):
                problem.epsilons.append(leaf)
    return problem


def _read_conditions(path: Path) -> tuple[dict[Term, Any], dict[Term, bool], bool]:
    fixed: dict[Term, Any] = {}
    conditions: dict[Term, bool] = {}
    flags, is_trusted = set(), True
    for condition, holds in path.decisions.items():
        subject = condition.args[0] if condition.args else condition
        if condition.op == "needs_grad":
            is_trusted &= holds
        elif condition.op == "is_none" and subject.op in ("input", "grad"):
            fixed |= {subject: None} if holds and subject.op == "input" else {}
        elif condition.op == "input":
            flags.add(condition)
            fixed |= {} if holds else {condition: 0}
        elif condition.op == "eq" and subject.op == "input" and condition.args[1].op == "const":
            flags.add(subject)
            fixed |= {subject: condition.args[1].data} if holds else {}
        elif is_within_reach([condition]):
            conditions[condition] = holds
        else:
            is_trusted = False
    # Flags may be tied together, and a chain of `==` may leave no other value.
    return fixed, conditions, is_trusted and (path.is_plausible or not flags)
