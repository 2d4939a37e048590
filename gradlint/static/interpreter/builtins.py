"""Python's built-in functions, and the methods of lists."""

from __future__ import annotations

import functools

import libcst as cst

from gradlint.static.interpreter import attributes, expressions, lengths, sizes, tensors
from gradlint.static.interpreter.loops import MAX_UNROLLED
from gradlint.static.interpreter.machine import Machine
from gradlint.static.interpreter.vocabulary import PURE_BUILTINS
from gradlint.static.terms import METADATA_OPS, subterms
from gradlint.static.values import Context, Items, Named, Value, items_of

_TYPES_OF_NONE = ("types.NoneType", "builtins.object")


def call_builtin(m: Machine, name: str, args: list[Value], node: cst.Call) -> Value | None:
    """The result, or None if the function is not modelled."""
    if not args:
        return m.sequence([], name == "list") if name in ("tuple", "list") else None
    if name in ("getattr", "hasattr", "setattr"):
        return _reflect(m, name, args, node)
    if name == "range" and m.sample:
        m.path.iterates |= _is_iteration_count(args)
        args = [sizes.resolved(m, each) for each in args]
    elif name in ("tuple", "list", "reversed", "enumerate", "zip", "sum"):
        args = [sizes.iterated(m, each) for each in args]
    first = args[0]
    if name in ("tuple", "list", "reversed", "enumerate", "zip", "range"):
        items = _iterate(m, name, args)
        if items is not None:
            return m.sequence(items, name != "tuple")
        if name == "tuple" and isinstance(first, Items) and not first.is_list:
            return first
        surplus = lengths.shared(args) if name == "zip" or len(args) == 1 else None
        if name in ("zip", "enumerate", "reversed"):
            m.release(args, node)
        return lengths.counted(m.open_sequence(name, args, name != "tuple"), surplus)
    if name == "map" and len(args) == 2 and (surplus := args[1].surplus) is not None:
        m.release(args, node)
        return lengths.counted(m.open_sequence(name, args, is_list=True), surplus)
    if name == "len":
        items = items_of(first)
        return (
            lengths.counted(Value(m.terms.make("len", (first.term.plain,))), first.surplus)
            if items is None
            else m.const(len(items))
        )
    if name == "sum" and isinstance(first, Items):
        if first.items:
            return functools.reduce(
                lambda a, b: tensors.binary(m, "add", a, b, node), args[1:] + first.items
            )
        if first.element:
            m.use(first.element, node)
    if name == "isinstance" and first.is_none:
        kinds = [kind for each in args[1:] for kind in each.leaves()]
        may_be_none = any(
            kind.term.data in _TYPES_OF_NONE or not isinstance(kind, Named) for kind in kinds
        )
        return m.unknown(name, args) if may_be_none else m.const(False)
    if name == "bool":
        return Value(m.terms.make("truth", (expressions.truth(m, first),)))
    if name == "float" and not first.is_const:
        return Value(m.apply("same", [first]))
    if name == "float" and isinstance(first.term.data, int | float):
        return first
    if name == "float" and first.term.data in ("inf", "-inf"):
        return m.const(float(first.term.data))
    if name == "int" and len(args) == 1:
        return Value(m.apply("int", args))
    if name == "round" and len(args) == 1:
        return Value(m.apply("int", [Value(m.apply(name, args))]))
    if name == "slice" and len(args) <= 3:
        none = m.const(None)
        return Value(m.apply("slice", [none, first, none] if len(args) == 1 else [*args, none][:3]))
    if name in ("min", "max") and (compared := items_of(first) if len(args) == 1 else args):
        return functools.reduce(lambda a, b: Value(m.apply(f"{name}imum", (a, b))), compared)
    if name in ("abs", "pow"):
        return Value(m.apply(name, args))
    return m.unknown(name, args) if name in PURE_BUILTINS else None


def _is_iteration_count(bounds: list[Value]) -> bool:
    """Whether a range follows from no tensor's size."""
    terms = subterms(bound.term for bound in bounds)
    return not any(term.op in METADATA_OPS for term in terms)


def _iterate(m: Machine, name: str, args: list[Value]) -> list[Value] | None:
    if name == "range":
        bounds = [arg.term.data for arg in args if arg.is_const and type(arg.term.data) is int]
        if len(bounds) != len(args) or len(bounds) > 3 or bounds[2:] == [0]:
            return None
        numbers = range(*bounds)
        return None if numbers[MAX_UNROLLED:] else [m.const(number) for number in numbers]
    columns = [items for arg in args if (items := items_of(arg)) is not None]
    if len(columns) != len(args):
        return None
    if name == "zip":
        return [m.sequence(list(row)) for row in zip(*columns, strict=False)]
    if name == "enumerate":
        return [m.sequence([m.const(index), item]) for index, item in enumerate(columns[0])]
    return columns[0][::-1] if name == "reversed" else list(columns[0])


def _reflect(m: Machine, name: str, args: list[Value], node: cst.Call) -> Value | None:
    owner = args[0]
    attribute = args[1].term.data if len(args) > 1 and args[1].is_const else None
    if not isinstance(owner, Context) or not isinstance(attribute, str):
        return None if name == "setattr" or isinstance(owner, Context) else m.unknown(name, args)
    if name == "setattr" and len(args) == 3:
        attributes.store(m, owner, attribute, args[2], node)
        return m.const(None)
    is_set = attribute in owner.attributes
    if name == "getattr" and (is_set or len(args) == 2):
        return attributes.read(m, owner, attribute, node)
    if is_set:
        return m.const(True)
    # Code that asks expects someone to have set it, perhaps from outside through `grad_fn`.
    m.escape(node)
    return m.unknown(name, args)


def call_list_method(
    m: Machine, owner: Items, name: str, args: list[Value], node: cst.Call
) -> Value:
    if m.sample and (result := _rearrange_list(m, owner, name, args)):
        return result
    added = (args if name == "append" else items_of(args[0])) if len(args) == 1 else None
    is_flat = added is not None and not any(
        isinstance(item, Items) and item.is_list for item in added
    )
    if name in ("append", "extend") and owner.items is not None and is_flat and not m.loops:
        owner.items = m.sequence([*owner.items, *(added or ())]).items
        return m.const(None)
    surplus = None
    if name in ("append", "extend", "insert") and not m.loops:
        surplus = lengths.joined([owner, *args]) if name == "extend" else lengths.joined([owner], 1)
    contents = [owner.term, *map(m.term_of, args)]
    m.release([owner, *args], node)
    if owner.is_list:
        owner.term = m.terms.make("opaque", (owner.term, *contents), node)
    owner.surplus = surplus
    return m.unknown(node, [owner, *args])


def _rearrange_list(m: Machine, owner: Items, name: str, args: list[Value]) -> Value | None:
    position = sizes.resolved(m, args[0]).term.data if args else -1
    if owner.items is None or type(position) is not int:
        return None
    if name == "numel":
        return Value(m.apply(name, [owner]))
    if name == "pop" and -len(owner.items) <= position < len(owner.items):
        return owner.items.pop(position)
    if name == "reverse":
        owner.items.reverse()
    elif name == "insert" and len(args) == 2 and not isinstance(args[1], Items):
        owner.items.insert(position, args[1])
    else:
        return None
    return m.const(None)
