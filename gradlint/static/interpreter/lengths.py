"""Counts that are known only relative to the number of forward's `*inputs`: see `Value.surplus`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import libcst as cst
from libcst.helpers import get_full_name_for_node

from gradlint.static.terms import Term
from gradlint.static.values import Items, Value, items_of

V = TypeVar("V", bound=Value)


def counted(value: V, surplus: int | None, more: int = 0) -> V:
    value.surplus = None if surplus is None else surplus + more
    return value


def frozen(sequence: Value) -> Value:
    is_list = isinstance(sequence, Items) and sequence.is_list
    return counted(Items(sequence.term, None), sequence.surplus) if is_list else sequence


def joined(sequences: Iterable[Value], singles: int = 0) -> int | None:
    """The length of several sequences put end to end, with `singles` more items."""
    unknown = []
    for sequence in sequences:
        if (items := items_of(sequence)) is None:
            unknown.append(sequence.surplus)
        else:
            singles += len(items)
    return unknown[0] + singles if len(unknown) == 1 and unknown[0] is not None else None


def shared(values: Iterable[Value]) -> int | None:
    surpluses = {value.surplus for value in values}
    return surpluses.pop() if len(surpluses) == 1 else None


def sliced(sequence: Value, where: Term) -> int | None:
    """Only `[2:]`, `[:-1]` and the like leave a length that grows with the sequence."""
    if where.op != "slice" or sequence.surplus is None:
        return None
    if any(each.op != "const" or not isinstance(each.data or 0, int) for each in where.args):
        return None
    start, stop, step = (each.data for each in where.args)
    if step is not None or (start or 0) < 0 or (stop is not None and stop >= 0):
        return None
    return int(sequence.surplus - (start or 0) + (stop or 0))


def shifted(op: str, left: Value, right: Value) -> int | None:
    """The surplus of a count after a constant is added or subtracted."""
    if op == "add" and left.is_const:
        left, right = right, left
    if left.surplus is None or not right.is_const or type(right.term.data) is not int:
        return None
    return {"add": left.surplus + right.term.data, "sub": left.surplus - right.term.data}.get(op)


def grown_by(loop: cst.For, names: dict[str, Value]) -> dict[Items, int]:
    """The lists that gain exactly one item in each iteration, with their lengths before."""
    nodes: list[cst.CSTNode] = [loop.body]
    for node in nodes:
        nodes += node.children
    if any(isinstance(node, cst.Break | cst.Continue | cst.Return) for node in nodes):
        return {}
    mentions = [node.value for node in nodes if isinstance(node, cst.Name)]
    grown = {}
    for name, value in names.items():
        if isinstance(value, Items) and value.is_list and value.items is not None:
            appends = _appends(loop.body, name)
            if appends and mentions.count(name) == appends:
                grown[value] = len(value.items)
    return grown


def _appends(node: cst.CSTNode | None, name: str) -> int:
    """The number of `name.append` calls in a block, if each way through it makes just one."""
    if isinstance(node, cst.If):
        branches = (_appends(node.body, name), _appends(node.orelse, name))
        return sum(branches) if all(branches) else 0
    if isinstance(node, cst.Else):
        return _appends(node.body, name)
    if isinstance(node, cst.BaseSuite | cst.SimpleStatementLine):
        counts = [count for each in node.body if (count := _appends(each, name))]
        return counts[0] if len(counts) == 1 else 0
    call = node.value if isinstance(node, cst.Expr) else None
    return int(isinstance(call, cst.Call) and get_full_name_for_node(call) == f"{name}.append")
