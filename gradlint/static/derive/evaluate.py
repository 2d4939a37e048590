"""Evaluates terms at one point."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from gradlint.static.derive import (
    axes,
    elementwise,
    fourier,
    indexing,
    linalg,
    patterns,
    products,
    reductions,
    shapes,
    windows,
)
from gradlint.static.derive.tensor import Misfit, OutOfReach, Tensor, as_tensor
from gradlint.static.terms import Term, Unfollowed, subterms

_MODULES = (
    axes, elementwise, fourier, indexing, linalg, patterns, products, reductions, shapes, windows,
)  # fmt: skip
OPERATIONS = {name: function for each in _MODULES for name, function in each.OPERATIONS.items()}
_EVALUABLE = {*OPERATIONS, "const", "input", "grad", "keyword", "overwritten", "autograd"}
_KEYWORD_SYNONYMS = {
    "axis": "dim",
    "keepdims": "keepdim",
    "split_size_or_sections": "split_size",
    "num_groups": "groups",
}
_DIFFERENT_IN_NUMPY = frozenset(
    "var std max min dot transpose view flatten resize repeat split sort size nonzero".split()
)
MAX_TERMS = 1000
STEP = 1e-6
"""The step of a finite difference."""


def is_within_reach(terms: Iterable[Term]) -> bool:
    try:
        return not needs_sizes(terms)
    except OutOfReach:
        return False


def needs_sizes(roots: Iterable[Term]) -> bool:
    """Whether the terms have parts that may become known once the tensors' sizes are, such as the
    result of a loop. Raises OutOfReach for what no sizes would help with."""
    terms = list(subterms(roots))
    unknown = [term for term in terms if term.op not in _EVALUABLE]
    calls = [term for term in unknown if isinstance(term.data, Unfollowed)]
    for term in (*calls, *unknown):
        if obstacle := _obstacle(term):
            raise OutOfReach(obstacle)
    ops = {term.op for term in terms}
    if len(terms) > MAX_TERMS:
        raise OutOfReach("a formula that is too long")
    if "numpy" in ops and (differing := ops & _DIFFERENT_IN_NUMPY):
        raise OutOfReach(f"`{min(differing)}`, which NumPy and torch define differently")
    # Noise that is not made into a mask usually simulates a quantiser.
    uses = (term.op for term in terms for arg in term.args if arg.op == "rand_like")
    if "rand_like" in ops and not elementwise.COMPARISONS.issuperset(uses):
        raise OutOfReach("random noise")
    return bool(unknown)


def known_parts(roots: Iterable[Term]) -> list[Term]:
    """The terms at or below the roots that can be evaluated, each after its arguments."""
    is_known: dict[Term, bool] = {}

    def visit(term: Term) -> bool:
        if term not in is_known:
            parts = [visit(arg) for arg in term.args]
            is_known[term] = all(parts) and term.op in _EVALUABLE
        return is_known[term]

    for root in roots:
        visit(root)
    return [term for term, known in is_known.items() if known and term.op in OPERATIONS]


def _obstacle(term: Term) -> str | None:
    if isinstance(term.data, Unfollowed):
        return f"a call of `{term.data.callee}`"
    if term.op in ("attribute", "metadata"):
        return f"the attribute `{term.data}`"
    if term.op not in ("opaque", "touched"):
        return f"the operation `{term.op}`"
    if term.args or term.data == "mixed":
        return None
    name = term.data[-1] if type(term.data) is tuple else term.data
    return (
        f"the value of `{name}`" if isinstance(name, str) else "a value from outside the Function"
    )


def arguments_for(term: Term, parameters: Collection[str]) -> Iterator[Term]:
    """What the term passes for any of these parameters of its operation."""
    names = _parameters(term.op)
    for position, arg in enumerate(term.args if names else ()):
        if arg.op == "keyword":
            if _KEYWORD_SYNONYMS.get(arg.data, arg.data) in parameters:
                yield arg.args[0]
        elif names[min(position, len(names) - 1)] in parameters:
            yield arg


@functools.cache
def _parameters(op: str) -> list[str]:
    """The names of an op's positional parameters. A starred one is the last."""
    if op not in OPERATIONS or op in elementwise.OPERATIONS:
        return []
    listed = inspect.signature(OPERATIONS[op]).parameters.values()
    return [each.name for each in listed if each.kind < each.KEYWORD_ONLY]


class Point:
    """Values for the leaves, and for each term that has been computed from them."""

    def __init__(self, leaves: Mapping[Term, Any]) -> None:
        self.values = dict(leaves)

    def moved(self, leaf: Term, value: Any, held: Iterable[Term] = ()) -> Point:
        """With another value for one leaf. The `held` terms keep theirs all the same."""
        kept = {term: each for term, each in self.values.items() if leaf not in term.sources}
        kept |= {term: self(term) for term in held}
        return Point(kept | {leaf: value})

    def __call__(self, term: Term) -> Any:
        if term not in self.values:
            self.values[term] = term.data if term.op == "const" else self._compute(term)
        return self.values[term]

    def _gradient(self, output: Term, leaf: Term, incoming: Term) -> Tensor:
        """What `torch.autograd.grad` returns, by central differences."""
        value, result, weights = (as_tensor(self(each)) for each in (leaf, output, incoming))
        if weights.shape != result.shape:
            raise Misfit
        later = {term for term in subterms([output]) if leaf in subterms([term])}
        kept = {term: each for term, each in self.values.items() if term not in later}

        def total(element: int, step: float) -> float:
            data = [number + step * (at == element) for at, number in enumerate(value.data)]
            moved = as_tensor(Point(kept | {leaf: Tensor(value.shape, data)})(output))
            return sum(w * n for w, n in zip(weights.data, moved.data, strict=False))

        elements = range(len(value.data))
        return Tensor(
            value.shape, [(total(e, STEP) - total(e, -STEP)) / (2 * STEP) for e in elements]
        )

    def _compute(self, term: Term) -> Any:
        if term.op == "overwritten":
            return self(term.args[1])
        if term.op == "autograd":
            return self._gradient(*term.args)
        if term.op not in OPERATIONS:
            raise OutOfReach(_obstacle(term) or "code that cannot be followed")
        args, keywords, values = [], {}, self.values
        for arg in term.args:
            if arg.op == "keyword":
                keywords[_KEYWORD_SYNONYMS.get(arg.data, arg.data)] = self(arg.args[0])
            else:
                args.append(values[arg] if arg in values else self(arg))
        try:
            return OPERATIONS[term.op](*args, **keywords)
        except (TypeError, AttributeError) as error:
            raise OutOfReach(f"this form of `{term.op}`") from error
        except (Misfit, ArithmeticError, ValueError, IndexError) as error:
            raise Misfit(term) from error
