"""Follows a path once more with the tensors' sizes known, so that its loops can be written out.

The machine then has a `sample`: example inputs, at which any term can be evaluated. Terms stay
symbolic. Only what steers the code is taken from the sample: lengths, ranges and conditions.
Without a sample, these functions change nothing.
"""

from __future__ import annotations

from typing import Any

from gradlint.static.derive.tensor import Tensor
from gradlint.static.interpreter import vocabulary as words
from gradlint.static.interpreter.machine import Machine, Raised
from gradlint.static.values import Sharing, Value


def resolved(m: Machine, value: Value) -> Value:
    """A number that follows from the sizes and options, as a constant."""
    number = m.settled(value.term) if type(value) is Value else None
    return m.const(number) if isinstance(number, int | float) else value


def spread(m: Machine, value: Value) -> Value:
    """A shape, or the result of `split`, `tolist` or the like, as a sequence of known length."""
    op = value.term.op
    if type(value) is not Value or not (op in words.PIECES or op in ("shape", "size", "tolist")):
        return value
    example = m.example(value.term)
    if op == "tolist":
        return _listed(m, value, example)
    if type(example) is not tuple:
        return value
    return m.sequence([part(m, value, index, len(example)) for index in range(len(example))])


def iterated(m: Machine, value: Value) -> Value:
    """A tensor as the sequence of its rows."""
    example = m.example(value.term) if type(value) is Value else None
    if not isinstance(example, Tensor):
        return value
    if not example.rank:
        raise Raised
    rows = [Value(m.apply("index", (value, m.const(row))), True) for row in range(example.shape[0])]
    return m.sequence([row.share_memory_of(value, Sharing.VIEW) for row in rows])


def part(m: Machine, whole: Value, position: int, count: int | None) -> Value:
    """One item of a shape, or of the pieces of a tensor. `count` is how many there must be."""
    item = Value(m.apply("unpack", (whole, m.const(position), m.const(count))))
    if whole.base is not whole:
        item.share_memory_of(whole, Sharing.VIEW).is_tensor = whole.base.is_tensor
    return item


def _listed(m: Machine, value: Value, example: Any) -> Value:
    if not isinstance(example, Tensor) or not example.rank:
        return value
    rows = [Value(m.apply("index", (value, m.const(row)))) for row in range(example.shape[0])]
    return m.sequence([_listed(m, row, m.example(row.term)) for row in rows], is_list=True)
