"""Runs statements."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import libcst as cst
from libcst.helpers import get_full_name_for_node

from gradlint.static.derive.tensor import Tensor
from gradlint.static.events import Unpack, Write
from gradlint.static.interpreter import (
    attributes,
    expressions,
    lengths,
    loops,
    matching,
    sizes,
    tensors,
)
from gradlint.static.interpreter import vocabulary as words
from gradlint.static.interpreter.machine import Machine, Raised, Unfollowable
from gradlint.static.values import Context, Items, Sharing, Value, items_of


class Control(enum.Enum):
    NEXT = enum.auto()
    BREAK = enum.auto()
    CONTINUE = enum.auto()
    RETURN = enum.auto()


def run(m: Machine, block: cst.BaseSuite | cst.SimpleStatementLine) -> Control:
    for statement in block.body:
        m.step()
        handler = _HANDLERS.get(type(statement))
        if handler is None:
            raise Unfollowable
        flow = handler(m, statement)
        if type(flow) is Control and flow is not Control.NEXT:
            return flow
    return Control.NEXT


def assign(m: Machine, target: cst.BaseExpression, value: Value) -> None:
    if not m.calls:
        m.path.reached.add(id(target))
    if type(target) is cst.Name:
        if target.value in (frame := m.frames[-1]).global_names:
            attributes.store(m, attributes.module_of(m), target.value, value, target)
        else:
            frame.names[target.value] = value
    elif isinstance(target, cst.Attribute):
        owner = expressions.evaluate(m, target.value)
        attributes.store(m, owner, target.attr.value, value, target)
    elif isinstance(target, cst.Subscript):
        owner, where = expressions.evaluate(m, target.value), expressions.position(m, target)
        _assign_item(m, owner, where, value, target)
    elif isinstance(target, cst.Tuple | cst.List):
        _unpack(m, target, sizes.iterated(m, value))
    else:
        raise Unfollowable


def _assign_item(m: Machine, owner: Value, where: Value, value: Value, node: cst.CSTNode) -> None:
    if isinstance(owner, Items):
        where = sizes.resolved(m, where)
        items, index = owner.items, where.term.data if where.is_const else None
        in_range = items and type(index) is int and -len(items) <= index < len(items)
        if items and in_range and not m.loops and owner not in (value, *(items_of(value) or ())):
            items[index or 0] = value
        elif m.sample and items is not None and where.is_const and not in_range:
            raise Raised
        else:
            surplus = None if where.term.op == "slice" else owner.surplus
            m.release([owner, value], node)
            owner.surplus = surplus
    elif isinstance(value, Context) or owner.is_const or type(owner) is not Value:
        m.release([value], node)
    elif key := attributes.key_name(where):
        attributes.store(m, owner, key, value, node)
        owner.term = m.terms.make("touched", (owner.term, m.term_of(value)))
    else:
        m.write(owner, m.apply("assign", (owner, where, value)), "item assignment", node)


def _unpack(m: Machine, target: cst.Tuple | cst.List, value: Value) -> None:
    elements = target.elements
    stars = [i for i, element in enumerate(elements) if type(element) is cst.StarredElement]
    items = items_of(value)
    if items is None:
        for index, element in enumerate(elements):
            assign(m, element.value, _unknown_part(m, value, index, target, stars))
        return
    names = [e.value.value if isinstance(e.value, cst.Name) else None for e in elements]
    unpack = Unpack(len(items), len(elements) - len(stars), not stars, names)
    if isinstance(value, Items) and value.is_saved:
        m.fault(unpack, target)
    if not unpack.fits:
        raise Raised
    items = list(items)
    for star in stars:
        rest = slice(star, star + len(items) - unpack.needed)
        items[rest] = [m.sequence(items[rest], is_list=True)]
    for element, item in zip(elements, items, strict=True):
        assign(m, element.value, item)


def _unknown_part(
    m: Machine, whole: Value, index: int, target: cst.Tuple | cst.List, stars: list[int]
) -> Value:
    if index in stars:
        rest = m.open_sequence(target, [whole], is_list=True)
        return lengths.counted(rest, whole.surplus, 1 - len(target.elements))
    if whole.term.op == "needs_input_grad" and not stars:
        return attributes.subscript(m, whole, m.const(index), target)
    position = index - len(target.elements) if stars and index > stars[0] else index
    count = None if stars else len(target.elements)
    if whole.term.op in ("shape", "size") and count and len(whole.term.args) == 1:
        m.path.ranks[whole.term.args[0]] = count
    if whole.term.op in ("shape", "size", *words.PIECES):
        return sizes.part(m, whole, position, count)
    part = m.unknown("part", (whole, m.const(position), m.const(count)))
    return part.share_memory_of(whole, Sharing.VIEW) if whole.base is not whole else part


def _assignment(m: Machine, node: cst.Assign) -> None:
    value = expressions.evaluate(m, node.value)
    for each in node.targets:
        assign(m, each.target, value)


def _annotated(m: Machine, node: cst.AnnAssign) -> None:
    if node.value is not None:
        assign(m, node.target, expressions.evaluate(m, node.value))


def _augmented(m: Machine, node: cst.AugAssign) -> None:
    m.path.reached.add(id(node))
    old, operand = expressions.evaluate(m, node.target), expressions.evaluate(m, node.value)
    op = expressions.OPERATORS[type(node.operator).__name__.removesuffix("Assign")]
    new = tensors.binary(m, op, old, operand, node)
    if isinstance(old, Items):
        if old.is_list:
            old.term, old.items = new.term, None if m.loops else items_of(new)
            old.surplus = None if m.loops else new.surplus
            new = old
    elif not isinstance(node.target, cst.Subscript) and not isinstance(new, Items):
        example = m.example(old.term)
        if isinstance(example, int | float):
            pass  # A number is rebound, and no other name sees the change.
        elif old.is_tensor or old.base.is_tensor or isinstance(example, Tensor):
            m.write(old, new.term, "augmented assignment", node)
            return
        elif old.term.sources and type(old) is Value:
            # A tensor would change in place and a number would not; other names get neither.
            if old.input_index is not None:
                m.record(Write(old, "augmented assignment", new.term), node)
            m.release([old, operand], node)
    assign(m, node.target, new)


def _if(m: Machine, node: cst.If, in_chain: bool = False) -> Control:
    # A branch that only rejects bad arguments is not worth a path.
    assume = False if _raises(node.body) else None
    if assume is None and isinstance(node.orelse, cst.Else) and _raises(node.orelse.body):
        assume = True
    guards = m.guards
    try:
        if expressions.holds(m, node.test, assume):
            return run(m, node.body)
        m.guards = guards
        if isinstance(node.orelse, cst.If):
            return _if(m, node.orelse, in_chain=True)
        if node.orelse:
            return run(m, node.orelse.body)
        # The author of an `elif` chain without an `else` expects one of its branches to run.
        m.path.is_plausible &= not in_chain
        return Control.NEXT
    finally:
        m.guards = guards


def _raises(block: cst.BaseSuite) -> bool:
    last = block.body[-1]
    return isinstance(
        last.body[-1] if isinstance(last, cst.SimpleStatementLine) else last, cst.Raise
    )


def _assert(m: Machine, node: cst.Assert) -> None:
    guards = m.guards
    if not isinstance(node.test, cst.BooleanOperation) or isinstance(node.test.operator, cst.And):
        if not expressions.holds(m, node.test, assume=True):
            raise Raised
    else:
        # Any of the alternatives may be the one that holds, so the options are tied together.
        m.path.is_plausible = False
    m.guards = guards


def _return(m: Machine, node: cst.Return) -> Control:
    value = m.const(None) if node.value is None else expressions.evaluate(m, node.value)
    m.frame.returned, m.frame.returned_at = value, node.value or node
    return Control.RETURN


def _raise(m: Machine, node: cst.Raise) -> None:
    raise Raised


def _with(m: Machine, node: cst.With) -> Control:
    for item in node.items:
        manager = expressions.evaluate(m, item.item)
        if item.asname:
            assign(m, item.asname.name, m.unknown(item, [manager]))
    return run(m, node.body)


def _try(m: Machine, node: cst.Try) -> Control:
    """Follows the way on which nothing is raised."""
    m.handlers += bool(node.handlers)
    try:
        flow = run(m, node.body)
    except Raised as raised:
        raise (Unfollowable if node.handlers else Raised) from raised
    finally:
        m.handlers -= bool(node.handlers)
    if node.orelse and flow is Control.NEXT:
        flow = run(m, node.orelse.body)
    last = run(m, node.finalbody.body) if node.finalbody else Control.NEXT
    return flow if last is Control.NEXT else last


def _define(m: Machine, node: cst.FunctionDef | cst.ClassDef) -> None:
    if isinstance(node, cst.FunctionDef):
        m.frame.names[node.name.value] = expressions.closure(m, node)
    else:
        m.release(m.frame.names.values(), node)
        m.frame.names[node.name.value] = m.unknown(node)


def _import(m: Machine, node: cst.Import | cst.ImportFrom) -> None:
    for alias in () if isinstance(node.names, cst.ImportStar) else node.names:
        name = alias.evaluated_alias or alias.evaluated_name.partition(".")[0]
        target: str | None = alias.evaluated_name if alias.asname else name
        if isinstance(node, cst.ImportFrom):
            module = node.module and not node.relative and get_full_name_for_node(node.module)
            target = f"{module}.{alias.evaluated_name}" if module in words.NAMESPACES else None
        m.frame.names[name] = attributes.named(m, target, name)


_HANDLERS: dict[type, Callable[[Machine, Any], object]] = {
    cst.SimpleStatementLine: run,
    cst.Expr: lambda m, node: expressions.evaluate(m, node.value),
    cst.Assign: _assignment,
    cst.AnnAssign: _annotated,
    cst.AugAssign: _augmented,
    cst.If: _if,
    cst.Assert: _assert,
    cst.Return: _return,
    cst.Raise: _raise,
    cst.With: _with,
    cst.Try: _try,
    cst.For: lambda m, node: loops.for_loop(m, node),
    cst.While: lambda m, node: loops.while_loop(m, node),
    cst.Match: lambda m, node: matching.match(m, node),
    cst.Break: lambda m, node: Control.BREAK,
    cst.Continue: lambda m, node: Control.CONTINUE,
    cst.FunctionDef: _define,
    cst.ClassDef: _define,
    cst.Import: _import,
    cst.ImportFrom: _import,
    cst.Global: lambda m, node: m.frame.global_names.update(n.name.value for n in node.names),
    **dict.fromkeys((cst.Pass, cst.Del), lambda m, node: None),
}
