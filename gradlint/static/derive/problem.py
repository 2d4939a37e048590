"""One path's formulas, and what each input is to them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from gradlint.core.domains import readings
from gradlint.static.derive import linalg, roles
from gradlint.static.derive.bounds import bounds_in
from gradlint.static.derive.evaluate import is_within_reach, known_parts, needs_sizes
from gradlint.static.derive.memo import spelling
from gradlint.static.derive.tensor import OutOfReach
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
    counts: list[Term] = field(default_factory=list)
    """The options that count elements or iterations."""
    numbers: list[Term] = field(default_factory=list)
    """The `data` that nothing shows to be tensors: an index among them may be a plain integer."""
    held: tuple[Term, ...] = ()
    """The terms that count as constants in the true derivative."""
    rerun: Callable[[Path, dict[Term, Any]], Path] | None = None
    """Follows the path again at given inputs, if its formulas depend on the sizes."""
    unrolled: dict[Hashable, Problem | None] = field(default_factory=dict)
    """What that gave for each trial so far; None if it did not fit."""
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
        lists = (
            self.outputs.values(),
            self.incoming,
            self.tensors,
            self.data,
            self.options,
            self.numbers,
            self.held,
            self.auxiliary_outputs,
        )
        terms = spelling([self.wanted, self.gradient], self.epsilons, *lists, *tables, *self.bounds)
        values = [list(table.values()) for table in tables]
        return repr((terms, list(self.outputs), values, self.is_forward_mode))

    @functools.cached_property
    def bounds(self) -> list[tuple[Term, Term]]:
        assert self.path.gradients
        return bounds_in(self.forward, subterms(self.path.gradients.terms))

    @functools.cached_property
    def known_terms(self) -> list[Term]:
        """The terms of forward that do not depend on a loop."""
        return known_parts(self.outputs.values())

    @property
    def has_matrix_product(self) -> bool:
        return any(term.op in _MATRIX_PRODUCTS for term in self.forward)

    @property
    def is_matrix_function(self) -> bool:
        """Forward inverts, factorises or iterates on a square matrix, which callers usually keep
        symmetric, definite or triangular."""
        ops = {term.op for term in self.forward}
        return not ops.isdisjoint(linalg.OPERATIONS) or ("eye" in ops and self.has_matrix_product)

    @property
    def has_factorisation(self) -> bool:
        return any(term.op in linalg.FACTORISATIONS for term in self.forward)

    @property
    def auxiliary_outputs(self) -> tuple[Term, ...]:
        """What forward computes with and also returns, but whose gradient backward ignores."""
        assert self.path.outputs
        found = []
        for index, term in enumerate(self.path.outputs.terms):
            while term.op in ("same", "squeeze", "view", "reshape") and term not in self.forward:
                term = term.args[0]
            if index not in self.outputs and term in self.forward and term.op != "input":
                found.append(term)
        return tuple(found)

    @property
    def has_distinct_indices(self) -> bool:
        """Forward stores at indices that it is given, or backward inverts them as a permutation."""
        stores = [t for t in self.forward if t.op in ("assign", "scatter", "index_copy")]
        inverted = [t for t in self.backward - self.forward if t.op in ("argsort", "sort")]
        inverted += [t for t in self.backward if t.op in ("assign", "scatter") and _counts_up(t)]
        indices = (*roles.selectors(stores), *inverted)
        return any(index.sources.intersection(self.data) for index in indices)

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
    def guards(self) -> list[Term]:
        """The tiny constants that only backward adds or clamps to."""
        own = self.backward - self.forward
        operands = {arg for term in own if term.op in roles.GUARDING_OPS for arg in term.args} & own
        return [t for t in operands if type(t.data) is float and 0 < abs(t.data) <= LARGEST_GUARD]

    def with_tiny_epsilons(self) -> Problem:
        options = [each for each in self.options if each not in self.epsilons]
        fixed = self.fixed | dict.fromkeys(self.epsilons, 1e-9)
        return replace(self, options=options, fixed=fixed, epsilons=[], unrolled={})

    def along(self, path: Path) -> Problem:
        """The same problem, with the formulas of another run of its path."""
        results, gradients = (each.terms if each else [] for each in (path.outputs, path.gradients))
        slot = 0 if self.is_forward_mode else self.slot
        if max(self.outputs) >= len(results) or slot >= len(gradients):
            raise OutOfReach("code that cannot be followed")
        outputs, gradient = {index: results[index] for index in self.outputs}, gradients[slot]
        needs_sizes([gradient, *outputs.values()])
        forward, backward = set(subterms(outputs.values())), set(subterms([gradient]))
        return replace(
            self,
            path=path,
            outputs=outputs,
            gradient=gradient,
            forward=forward,
            backward=backward,
            rerun=None,
        )


def pose(function: FunctionPaths, path: Path, slot: int) -> Problem:
    """Raises OutOfReach if the gradient or forward is."""
    assert path.outputs and path.gradients
    gradient, results = path.gradients.terms[slot], path.outputs.terms
    if not results or len(results) != len(path.incoming):
        needs_sizes([path.outputs.term])
        raise OutOfReach("a number of outputs that is not known")
    if not gradient.sources:
        needs_sizes([gradient])
        raise OutOfReach("a gradient that no input is seen to reach")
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
) -> Problem:
    has_loops = needs_sizes([*outputs.values(), gradient])
    if not outputs:
        raise OutOfReach("a backward that uses no incoming gradient")
    forward, backward = set(subterms(outputs.values())), set(subterms([gradient]))
    if any(term.data == "float8" for term in backward - forward):
        raise OutOfReach("a cast to float8 that only backward sees")
    fixed, conditions, is_trusted = _read_conditions(path, has_loops)
    wanted = path.inputs[slot].born
    leaves = {wanted} | forward | backward | set(subterms(conditions))
    if wanted in fixed:
        raise OutOfReach("a path on which the input is not a tensor")
    problem = Problem(
        path, slot, wanted, gradient, outputs, [value.born for value in path.incoming],
        {}, [], [], [], fixed, conditions, is_trusted, forward, backward,
    )  # fmt: skip
    problem.is_forward_mode, domains = function.is_forward_mode, dict(function.intent.domains)
    terms = forward | backward
    selectors, dimensions = roles.selectors(terms), roles.dimensions(terms)
    counts, tensors = roles.counts(terms), roles.tensors(terms)
    problem.rerun = function.rerun if has_loops else None
    for index, (value, declared) in enumerate(zip(path.inputs, function.inputs, strict=True)):
        leaf, name = value.born, declared.name
        problem.names[leaf] = name
        if leaf not in leaves or leaf in fixed:
            continue
        if within := (*domains.get(name, ()), *domains.get(str(index), ())):
            problem.domains[leaf] = within
        is_shaped = leaf in tensors or not set(within).issubset(["positive"])
        if index in trained:
            problem.tensors.append(leaf)
        elif declared.annotation not in _SCALAR_ANNOTATIONS and (
            value.is_tensor or is_shaped or (leaf in selectors and leaf not in dimensions)
        ):
            problem.tensors.append(leaf)
            problem.data.append(leaf)
            problem.numbers += [] if value.is_tensor or is_shaped else [leaf]
        elif leaf in dimensions:
            fixed[leaf] = -1
        else:
            problem.options.append(leaf)
            problem.counts += [leaf] if leaf in counts else []
            if roles.is_epsilon(leaf, terms) and all(
                number <= LARGEST_GUARD for number in function.numbers_given(index)
            ):
                problem.epsilons.append(leaf)
    return problem


def _counts_up(store: Term) -> bool:
    """As in `inverse[order] = arange(n)`."""
    value = store.args[-1]
    return not value.sources and any(term.op == "arange" for term in subterms([value]))


def _read_conditions(path: Path, has_loops: bool) -> tuple[dict[Term, Any], dict[Term, bool], bool]:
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
        elif not (_is_about_placement(condition) or (has_loops and is_about_a_loop(condition))):
            is_trusted = False
    # Flags may be tied together, and a chain of `==` may leave no other value.
    return fixed, conditions, is_trusted and (path.is_plausible or not flags)


def _is_about_placement(condition: Term) -> bool:
    """The device and the strides are the caller's to choose, and change no derivative."""
    return condition.op == "metadata" and condition.data in ("is_cuda", "is_cpu", "is_contiguous")


def is_about_a_loop(condition: Term) -> bool:
    """Whether a condition depends on the iteration, and so is decided anew in each."""
    return any(term.op == "opaque" and term.data == "iteration" for term in subterms([condition]))
