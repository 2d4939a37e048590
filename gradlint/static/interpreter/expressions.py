"""Evaluates expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import libcst as cst

from gradlint.static.interpreter import (
    attributes,
    calls,
    lengths,
    loops,
    sizes,
    statements,
    tensors,
)
from gradlint.static.interpreter.machine import MAX_STEPS, Machine, Unfollowable
from gradlint.static.source.module import SyntaxSite
from gradlint.static.terms import Term
from gradlint.static.values import Closure, Items, Value, items_of

OPERATORS = {
    "Add": "add",
    "Subtract": "sub",
    "Multiply": "mul",
    "Divide": "div",
    "FloorDivide": "floor_divide",
    "Modulo": "remainder",
    "Power": "pow",
    "MatrixMultiply": "matmul",
    "BitAnd": "logical_and",
    "BitOr": "logical_or",
    "BitXor": "logical_xor",
    "LeftShift": "shift_left",
    "RightShift": "shift_right",
    "Equal": "eq",
    "NotEqual": "ne",
    "LessThan": "lt",
    "LessThanEqual": "le",
    "GreaterThan": "gt",
    "GreaterThanEqual": "ge",
}


def evaluate(m: Machine, node: cst.CSTNode) -> Value:
    m.steps += 1
    handler = _HANDLERS.get(type(node))
    if handler is None or m.steps > MAX_STEPS:
        raise Unfollowable
    if not m.calls:
        m.path.reached.add(id(node))
    # Half of all expressions are local names.
    if type(node) is cst.Name and (local := m.frames[-1].names.get(node.value)):
        return local
    return sizes.spread(m, handler(m, node)) if m.sample else handler(m, node)


def holds(m: Machine, node: cst.BaseExpression, assume: bool | None = None) -> bool:
    """Decide a condition. With `assume`, it goes that way unless it is known not to."""
    if type(node) is cst.BooleanOperation:
        is_and = isinstance(node.operator, cst.And)
        left = holds(m, node.left, assume if assume == is_and else None)
        return holds(m, node.right, assume) if left == is_and else left
    if type(node) is cst.UnaryOperation and isinstance(node.operator, cst.Not):
        return not holds(m, node.expression, None if assume is None else not assume)
    term = truth(m, evaluate(m, node))
    outcome = m.decide(term, assume)
    if outcome:
        m.guards += (term.plain,)
    return outcome


def truth(m: Machine, value: Value) -> Term:
    items = items_of(value)
    return value.term if items is None else m.const(bool(items)).term


def is_none(m: Machine, value: Value) -> Value:
    born = value.born
    if born.op == "const":
        return m.const(born.data is None)
    if born.op == "grad":
        if value in m.materialised and not m.keeps_undefined and not m.escaped:
            return m.const(False)
    elif type(value) is not Value or value.is_surely_tensor:
        return m.const(False)
    return Value(m.terms.make("is_none", (born.plain,)))


class Spread(NamedTuple):
    values: list[Value]
    is_exact: bool
    """Whether their number is known."""
    surplus: int | None


def flatten(m: Machine, parts: Sequence[cst.BaseElement | cst.Arg]) -> Spread:
    """Values with their stars spread."""
    values, open_ended = [], []
    for part in parts:
        value = evaluate(m, part.value)
        if not (part.star if type(part) is cst.Arg else type(part) is cst.StarredElement):
            values.append(value)
            continue
        items = items_of(value)
        if items is None and value.surplus is not None:
            # Whoever gets the items of a list cannot change its length.
            value = lengths.frozen(value)
        values += [value] if items is None else items
        open_ended += [value] * (items is None)
    return Spread(values, not open_ended, lengths.joined(open_ended, len(values) - len(open_ended)))


def _display(m: Machine, node: cst.Tuple | cst.List) -> Value:
    values, is_exact, surplus = flatten(m, node.elements)
    is_list = isinstance(node, cst.List)
    if is_exact:
        return m.sequence(values, is_list)
    m.release(values, node)
    return lengths.counted(m.open_sequence(node, values, is_list), surplus)


def _container(m: Machine, node: cst.Dict | cst.Set) -> Value:
    values = [evaluate(m, element.value) for element in node.elements]
    keys = [getattr(element, "key", None) for element in node.elements]
    names = [key.raw_value for key in keys if type(key) is cst.SimpleString]
    return dictionary(m, names, values, node)


def dictionary(m: Machine, keys: list[str], values: list[Value], node: cst.CSTNode) -> Value:
    """The value of a dict display. Its items are followed if every key is a string."""
    result = m.unknown(node, values)
    if len(keys) == len(values) and not m.loops and all(type(each) is Value for each in values):
        m.contents[result] = values
        m.stored |= {(result.born.plain, f"[{k!r}]"): v for k, v in zip(keys, values, strict=True)}
    else:
        m.release(values, node)
    return result


def keywords_in(m: Machine, mapping: Value) -> dict[str, Value]:
    """What `**mapping` passes; empty if that is not known."""
    if mapping.term is not mapping.born or mapping not in m.contents:
        return {}
    return {key[2:-2]: v for (owner, key), v in m.stored.items() if owner is mapping.born.plain}


def _binary(m: Machine, node: cst.BinaryOperation) -> Value:
    left, right = evaluate(m, node.left), evaluate(m, node.right)
    return tensors.binary(m, OPERATORS[type(node.operator).__name__], left, right, node)


def _unary(m: Machine, node: cst.UnaryOperation) -> Value:
    value = evaluate(m, node.expression)
    if type(node.operator) is cst.Not:
        term = truth(m, value)
        return m.const(not term.data) if term.op == "const" else Value(m.terms.make("not", (term,)))
    m.use(value, node)
    if isinstance(node.operator, cst.Plus):
        return value
    is_minus = isinstance(node.operator, cst.Minus)
    if value.is_const and isinstance(value.term.data, int | float):
        return m.const(-value.term.data) if is_minus else m.unknown(node)
    return Value(m.apply("neg" if is_minus else "logical_not", [value]), value.is_tensor)


def _boolean(m: Machine, node: cst.BooleanOperation) -> Value:
    left = evaluate(m, node.left)
    if m.decide(truth(m, left)) == isinstance(node.operator, cst.And):
        return evaluate(m, node.right)
    return left


def _comparison(m: Machine, node: cst.Comparison) -> Value:
    left = evaluate(m, node.left)
    result = left
    for count, link in enumerate(node.comparisons):
        if count and not m.decide(result.term):
            break
        right = evaluate(m, link.comparator)
        result, left = compare(m, type(link.operator).__name__, left, right, node), right
    return result


def compare(m: Machine, operator: str, left: Value, right: Value, node: cst.CSTNode) -> Value:
    if (left.is_none or right.is_none) and operator in ("Is", "IsNot", "Equal", "NotEqual"):
        result = is_none(m, right if left.is_none else left)
    elif operator in OPERATORS:
        return tensors.binary(m, OPERATORS[operator], left, right, node)
    elif operator in ("Is", "IsNot") and right.is_const:
        result = tensors.binary(m, "eq", left, right, node)
    elif operator in ("In", "NotIn") and _are_settled_integers(m, left, right):
        result = m.const(m.settled(left.term) in m.settled(m.term_of(right)))
    else:
        result = m.unknown(operator.replace("Not", ""), (left, right))
    if "Not" not in operator:
        return result
    return m.const(not result.term.data) if result.is_const else Value(m.apply("not", [result]))


def _are_settled_integers(m: Machine, number: Value, listed: Value) -> bool:
    items = items_of(listed) if m.sample else None
    return items is not None and all(type(m.settled(v.term)) is int for v in (number, *items))


def _conditional(m: Machine, node: cst.IfExp) -> Value:
    guards = m.guards
    value = evaluate(m, node.body if holds(m, node.test) else node.orelse)
    m.guards = guards
    return value


def position(m: Machine, node: cst.Subscript) -> Value:
    """What stands between the brackets."""
    parts = []
    for element in node.slice:
        part = element.slice
        if type(part) is cst.Slice:
            bounds = (part.lower, part.upper, part.step)
            values = [m.const(None) if each is None else evaluate(m, each) for each in bounds]
            parts.append(Value(m.apply("slice", values)))
        else:
            assert isinstance(part, cst.Index)
            value = evaluate(m, part.value)
            parts.append(m.unknown(node, [value]) if part.star else _as_index(m, value))
    return parts[0] if len(parts) == 1 else m.sequence(parts)


def _as_index(m: Machine, value: Value) -> Value:
    """In an index, a list of numbers counts as a tensor, and a list of slices as a tuple."""
    items = items_of(value) if isinstance(value, Items) and value.is_list else None
    if items and not any(item.is_tensor or item.term.op == "slice" for item in items):
        return Value(m.apply("tensor", [value]), is_tensor=True)
    return value


def _subscript(m: Machine, node: cst.Subscript) -> Value:
    return attributes.subscript(m, evaluate(m, node.value), position(m, node), node)


def _walrus(m: Machine, node: cst.NamedExpr) -> Value:
    value = evaluate(m, node.value)
    statements.assign(m, node.target, value)
    return value


def closure(m: Machine, node: cst.Lambda | cst.FunctionDef) -> Value:
    return Closure(m.unknown(node).term, SyntaxSite(m.frame.span, node), m.frame)


_HANDLERS: dict[type, Callable[[Machine, Any], Value]] = {
    cst.Name: lambda m, node: attributes.lookup(m, node),
    cst.Attribute: lambda m, n: attributes.read(m, evaluate(m, n.value), n.attr.value, n),
    cst.Call: lambda m, node: calls.call(m, node),
    cst.Integer: lambda m, node: m.const(int(node.value, 0)),
    cst.Float: lambda m, node: m.const(float(node.value)),
    cst.SimpleString: lambda m, node: m.const(node.raw_value),
    cst.Ellipsis: lambda m, node: m.const(...),
    cst.Imaginary: lambda m, node: m.unknown(node),
    cst.FormattedString: lambda m, node: m.unknown(node),
    cst.ConcatenatedString: lambda m, node: m.unknown(node),
    cst.Tuple: _display,
    cst.List: _display,
    cst.Dict: _container,
    cst.Set: _container,
    cst.BinaryOperation: _binary,
    cst.UnaryOperation: _unary,
    cst.BooleanOperation: _boolean,
    cst.Comparison: _comparison,
    cst.IfExp: _conditional,
    cst.Subscript: _subscript,
    cst.NamedExpr: _walrus,
    cst.Lambda: closure,
    **dict.fromkeys(
        (cst.ListComp, cst.GeneratorExp, cst.SetComp, cst.DictComp),
        lambda m, node: loops.comprehension(m, node),
    ),
}
