"""Loops and comprehensions: unrolled over known items, and otherwise run once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import libcst as cst

from gradlint.static.interpreter import expressions, lengths, sizes, statements
from gradlint.static.interpreter.machine import Machine
from gradlint.static.values import Frame, Items, Sharing, Value, items_of

MAX_UNROLLED = 24

Comprehension = cst.ListComp | cst.GeneratorExp | cst.SetComp | cst.DictComp


def for_loop(m: Machine, node: cst.For) -> statements.Control:
    iterable = sizes.iterated(m, expressions.evaluate(m, node.iter))
    items = items_of(iterable)
    if items is None or len(items) > MAX_UNROLLED:
        surplus = None if m.loops else iterable.surplus
        grown = {} if surplus is None else lengths.grown_by(node, m.frame.names)
        with _unknown_iterations(m, node):
            statements.assign(m, node.target, _any_item(m, iterable, node))
            flow = statements.run(m, node.body)
        for each, length in grown.items():
            lengths.counted(each, surplus, length)
        return _after(m, node, flow)
    flow = statements.Control.NEXT
    for item in list(items):
        statements.assign(m, node.target, item)
        flow = statements.run(m, node.body)
        if _leaves_loop(flow):
            break
    return _after(m, node, flow)


def while_loop(m: Machine, node: cst.While) -> statements.Control:
    if m.sample:
        flow, m.path.iterates = statements.Control.NEXT, True
        while not _leaves_loop(flow) and expressions.holds(m, node.test):
            flow = statements.run(m, node.body)
        return _after(m, node, flow)
    with _unknown_iterations(m, node):
        expressions.evaluate(m, node.test)
        flow = statements.run(m, node.body)
    return _after(m, node, flow)


def _leaves_loop(flow: statements.Control) -> bool:
    return flow in (statements.Control.BREAK, statements.Control.RETURN)


def _after(m: Machine, node: cst.For | cst.While, flow: statements.Control) -> statements.Control:
    if flow is statements.Control.RETURN:
        return flow
    if node.orelse and flow is not statements.Control.BREAK:
        return statements.run(m, node.orelse.body)
    return statements.Control.NEXT


@contextlib.contextmanager
def _unknown_iterations(m: Machine, node: cst.CSTNode) -> Iterator[None]:
    """Whatever the body rebinds is unknown afterwards, and may carry any of the rest."""
    frame, before = m.frame, dict(m.frame.names)
    m.loops += 1
    try:
        yield
    finally:
        m.loops -= 1
    changed = {name: value for name, value in frame.names.items() if before.get(name) is not value}
    carried = m.unknown(node, [*changed.values(), *(before[n] for n in changed if n in before)])
    for name in changed:
        is_tensor = changed[name].is_tensor and before.get(name, changed[name]).is_tensor
        frame.names[name] = Value(m.apply("opaque", [carried], name), is_tensor)
    if frame.returned is not None:
        frame.returned = m.unknown(node, [frame.returned, carried])


def _any_item(m: Machine, iterable: Value, node: cst.CSTNode) -> Value:
    if isinstance(iterable, Items) and iterable.element:
        return iterable.element
    item = m.unknown(node, [m.unknown("iteration", [iterable])])
    if iterable.born.op == "opaque" and iterable.born.data == "range":
        m.counters.add(item)
    if iterable.is_tensor or iterable.born.op in ("chunk", "split", "unbind"):
        return item.share_memory_of(iterable, Sharing.VIEW)
    # As with `zip(rows, out)`: a write to the item may land in anything that was iterated.
    surplus = iterable.surplus
    m.release([iterable], node)
    iterable.surplus = surplus
    return item


def comprehension(m: Machine, node: Comprehension) -> Value:
    outer = m.frame
    results: list[Value] = []
    m.frames.append(Frame(outer.span, outer.scope, enclosing=outer))
    try:
        iterable = expressions.evaluate(m, node.for_in.iter)
        surplus = None if node.for_in.ifs or node.for_in.inner_for_in else iterable.surplus
        decided = len(m.decisions.made)
        is_exact = _generate(m, node, node.for_in, iterable, results)
        tests = list(m.decisions.made)[decided:]
    finally:
        m.frames.pop()
    if isinstance(node, cst.SetComp | cst.DictComp):
        return m.unknown(node, results)
    if is_exact:
        return m.sequence(results, True)
    result = m.open_sequence(node, results, True)
    if node.for_in.ifs:
        m.path.selections[result] = tests
    return lengths.counted(result, surplus)


def _generate(
    m: Machine, node: Comprehension, clause: cst.CompFor, iterable: Value, results: list[Value]
) -> bool:
    iterable = sizes.iterated(m, iterable)
    items = items_of(iterable)
    is_exact = items is not None and len(items) <= MAX_UNROLLED
    unknown = int(not is_exact)
    m.loops += unknown
    try:
        for item in list(items or ()) if is_exact else [_any_item(m, iterable, clause)]:
            statements.assign(m, clause.target, item)
            if not all(expressions.holds(m, condition.test) for condition in clause.ifs):
                continue
            if clause.inner_for_in:
                inner = expressions.evaluate(m, clause.inner_for_in.iter)
                is_exact &= _generate(m, node, clause.inner_for_in, inner, results)
            else:
                element = node.value if isinstance(node, cst.DictComp) else node.elt
                results.append(expressions.evaluate(m, element))
    finally:
        m.loops -= unknown
    if not is_exact:
        results.append(iterable)
    return is_exact
