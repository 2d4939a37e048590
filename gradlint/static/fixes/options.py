"""Which inputs can have no gradient, so that a None for them loses nothing.

A default, or the literal that one call passes, proves nothing: `bias=None` is a tensor elsewhere.
"""

from __future__ import annotations

import ast
import re

from gradlint.static.model import FunctionModel

_NEVER_TRAINED = {"int", "bool", "str", "dtype", "device", "Size"}
_WRAPPERS = {"None", "Optional", "Union", "tuple", "Tuple", "list", "List", "torch", "typing"}
_SETTINGS = ("dim", "dims", "axis", "keepdim", "dtype", "device")


def has_no_gradient(function: FunctionModel, slot: int) -> bool:
    forward = function.definition.forward
    if slot >= len(function.inputs) or forward is None:
        return False
    return _is_declared_plain(function, slot) or _only_steers(function, slot, forward.node)


def _is_declared_plain(function: FunctionModel, slot: int) -> bool:
    declared = function.inputs[slot]
    types = set(re.findall(r"\w+", declared.annotation)) - _WRAPPERS
    if not types or not types <= {"float", *_NEVER_TRAINED}:
        return False
    if any(path.inputs[slot].is_tensor for path in function.paths if slot < len(path.inputs)):
        return False
    # A `float` is what becomes a learnt scale later, with its annotation left behind.
    return "float" not in types or all(
        call.count is not None and _is_literal(call.argument(slot, declared.name))
        for call in function.definition.call_sites
    )


def _is_literal(argument: ast.expr | None) -> bool:
    number = argument.operand if isinstance(argument, ast.UnaryOp) else argument
    return number is None or isinstance(number, ast.Constant)


def _only_steers(function: FunctionModel, slot: int, forward: ast.AST) -> bool:
    """Whether forward at most tests the input, names a dimension by it, or keeps it for later."""
    nodes = list(ast.walk(forward))
    reads = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    reads += [
        n.target for n in nodes if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)
    ]
    if getattr(forward, "decorator_list", [])[1:] or any(n.id in ("locals", "vars") for n in reads):
        return False
    harmless: list[ast.AST] = []
    kept: list[ast.Assign] = []
    for node in nodes:
        if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert):
            is_negated = isinstance(node.test, ast.UnaryOp)
            harmless += ast.iter_child_nodes(node.test) if is_negated else [node.test]
        elif isinstance(node, ast.Compare):
            harmless += [node.left, *node.comparators]
        elif isinstance(node, ast.keyword) and node.arg in _SETTINGS:
            harmless.append(node.value)
        elif isinstance(node, ast.Assign):
            kept.append(node)
    if not function.definition.is_split and isinstance(forward, ast.FunctionDef):
        ctx = "".join(each.arg for each in (*forward.args.posonlyargs, *forward.args.args)[:1])
        harmless += _never_read_back(ctx, kept, nodes)
    return all(read in harmless for read in reads if read.id == function.inputs[slot].name)


def _never_read_back(
    ctx: str, assignments: list[ast.Assign], nodes: list[ast.AST]
) -> list[ast.expr]:
    """The values that are put on ctx, provided that forward only ever writes to it."""
    writes = [
        node
        for node in nodes
        if isinstance(node, ast.Attribute)
        and ast.unparse(node.value) == ctx
        and (isinstance(node.ctx, ast.Store) or node.attr == "save_for_backward")
    ]
    if len(writes) != sum(isinstance(node, ast.Name) and node.id == ctx for node in nodes):
        return []
    return [each.value for each in assignments if all(target in writes for target in each.targets)]
