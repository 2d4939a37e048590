"""The two bounds of a clamp, which callers keep in order, so that trials must too."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from gradlint.static.derive.evaluate import Point
from gradlint.static.derive.tensor import Tensor, as_tensor
from gradlint.static.terms import Term

_SIDES = {"max": "min", "maximum": "min", "clamp_min": "min"}
_SIDES |= {"min": "max", "minimum": "max", "clamp_max": "max"}
_BELOW, _ABOVE = ("lt", "le"), ("gt", "ge")
_ZERO = Term("const", (), 0)


def bounds_in(forward: Iterable[Term], backward: Iterable[Term]) -> list[tuple[Term, Term]]:
    """Each lower bound with its upper one, in an order that does not vary between runs."""
    if not (clamps := [term for term in forward if _limits(term, set())[1]]):
        return []
    tests = {frozenset(map(_bare, t.args)) for t in backward if t.op in (*_BELOW, *_ABOVE)}
    compared = Counter(operand for test in tests for operand in test)
    subjects = {operand for operand, count in compared.items() if count > 1}
    pairs = set()
    for term in clamps:
        inner, limits = _limits(term, subjects)
        if inner is not None and len(limits) == 1:
            limits = _limits(inner, subjects)[1] | limits
        if len(limits) == 2:
            pairs.add((limits["min"], limits["max"]))
    return sorted(pairs, key=lambda pair: [_place(bound) for bound in pair])


def put_in_order(
    values: dict[Term, Any], pairs: list[tuple[Term, Term]], movable: Collection[Term]
) -> None:
    """Moves a bound that is a `movable` tensor past the other, or swaps two options."""
    for lower, upper in pairs:
        if upper in movable:
            if lower in movable:
                values[lower] = _halved(values[lower])
            width = values[upper] = _halved(values[upper], unsigned=True)
            floor = max(as_tensor(Point(dict(values))(lower)).data)
            if floor >= min(width.data):
                values[upper] = width._replace(data=[floor + number for number in width.data])
        elif lower in movable:
            ceiling = min(as_tensor(Point(dict(values))(upper)).data)
            width = _halved(values[lower], unsigned=True)
            if max(values[lower].data) >= ceiling:
                values[lower] = width._replace(data=[ceiling - number for number in width.data])
        elif all(type(values.get(bound)) in (int, float) for bound in (lower, upper)):
            values[lower], values[upper] = sorted((values[lower], values[upper]))


def _halved(tensor: Tensor, unsigned: bool = False) -> Tensor:
    """Leaves room for the clamped values on both sides."""
    return Tensor(tensor.shape, [(abs(each) if unsigned else each) / 2 for each in tensor.data])


def _limits(term: Term, subjects: set[Term]) -> tuple[Term | None, dict[str, Term]]:
    """What the term clamps, and its "min" and "max". Backward compares `subjects` with both."""
    args = term.args
    if term.op == "relu" and args:
        return args[0], {"min": _ZERO}
    if term.op == "clamp" and args:
        limits = {
            arg.data if arg.op == "keyword" else side: arg.args[0] if arg.op == "keyword" else arg
            for side, arg in zip(("min", "max"), args[1:], strict=False)
        }
        given = {side: _bare(bound) for side, bound in limits.items() if side in ("min", "max")}
        return args[0], {s: b for s, b in given.items() if b.op != "const" or b.data is not None}
    if term.op in _SIDES and len(args) == 2:
        inner, bound = sorted(args, key=lambda arg: (not arg.sources & subjects, _place(arg)))
        return inner, {_SIDES[term.op]: _bare(bound)}
    if term.op == "where" and len(args) == 3 and args[0].op in (*_BELOW, *_ABOVE):
        test, bound = args[0], _bare(args[1])
        if bound in (compared := [_bare(each) for each in test.args]):
            is_floor = (test.op in _BELOW) == (bound is compared[-1])
            return args[2], {"min" if is_floor else "max": bound}
    return None, {}


def _bare(term: Term) -> Term:
    while term.op in ("same", "expand"):
        term = term.args[0]
    return term


def _place(term: Term) -> float:
    """What is clamped comes before its bounds among the inputs."""
    return float(min(term.depends_on("input"), default=math.inf))
