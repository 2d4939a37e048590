"""Evaluates terms at one point."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from gradlint.static.derive import axes, elementwise, reductions, shapes
from gradlint.static.derive.tensor import Misfit, OutOfReach
from gradlint.static.terms import Term, subterms

_OPERATIONS = elementwise.OPERATIONS | reductions.OPERATIONS | shapes.OPERATIONS | axes.OPERATIONS
_EVALUABLE = {*_OPERATIONS, "const", "input", "grad", "keyword"}
_KEYWORD_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_DIFFERENT_IN_NUMPY = ("var", "std", "max", "min", "dot", "transpose", "view", "flatten", "resize")
MAX_TERMS = 300


def is_within_reach(terms: Iterable[Term]) -> bool:
    ops = set()
    for count, term in enumerate(subterms(terms)):
        if term.op not in _EVALUABLE or count >= MAX_TERMS:
            return False
        # Noise that is not made into a mask usually simulates a quantiser.
        if term.op not in elementwise.COMPARISONS and any(a.op == "rand_like" for a in term.args):
            return False
        ops.add(term.op)
    return "numpy" not in ops or ops.isdisjoint(_DIFFERENT_IN_NUMPY)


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
    """Those that can be passed by position. A starred one is the last."""
    if not (op in _OPERATIONS and op != "slice"):
        return []
    listed = inspect.signature(_OPERATIONS[op]).parameters.values()
    return [each.name for each in listed if each.kind < each.KEYWORD_ONLY]


class Point:
    """Values for the leaves, and for each term that has been computed from them."""

    def __init__(self, leaves: Mapping[Term, Any]) -> None:
        self.values = dict(leaves)

    def moved(self, leaf: Term, value: Any) -> Point:
        kept = {term: each for term, each in self.values.items() if leaf not in term.sources}
        return Point(kept | {leaf: value})

    def __call__(self, term: Term) -> Any:
        if term not in self.values:
            self.values[term] = term.data if term.op == "const" else self._compute(term)
        return self.values[term]

    def _compute(self, term: Term) -> Any:
        if term.op not in _OPERATIONS:
            raise OutOfReach
        args, keywords, values = [], {}, self.values
        for arg in term.args:
            if arg.op == "keyword":
                keywords[_KEYWORD_SYNONYMS.get(arg.data, arg.data)] = self(arg.args[0])
            else:
                args.append(values[arg] if arg in values else self(arg))
        try:
            return _OPERATIONS[term.op](*args, **keywords)
        except (TypeError, AttributeError) as error:
            # A form of the operation that is not modelled.
            raise OutOfReach from error
        except (ArithmeticError, ValueError, IndexError) as error:
            raise Misfit from error
