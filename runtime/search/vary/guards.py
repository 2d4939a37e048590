"""What the source says of the inputs that a Function is meant for."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from gradlint.core.conventions import LAYOUT_FUNCTIONS, PADDING_FUNCTIONS
from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.replay.arguments import name_of
from gradlint.runtime.search.vary.variant import OfLayout, OfOption, OfSize, OfValues, Variant
from gradlint.runtime.source.wrappers import names_in, own_source, wrappers_of

_SIZES = frozenset({"shape", "size", "numel"})
_DOCUMENTED = {
    OfLayout: re.compile(r"(must|should|expect|assum|requir)[^.]*contiguous", re.IGNORECASE),
    OfSize: re.compile(
        r"(must|should|expect|assum|requir|only)[^.]*"
        r"(divisible|multiple of|power of (2|two)|square|even\b)",
        re.IGNORECASE,
    ),
}


def guard_against(call: Call, variant: Variant) -> str | None:
    """Why the Function's callers may never pass it this variant."""
    for wrapper, applied in wrappers_of(call):
        if isinstance(variant, OfLayout) and _sets_layout(call, variant, wrapper, applied):
            return f"`{wrapper.name}` sees to the layout before it calls it"
        if isinstance(variant, OfSize) and _limits_size(variant, wrapper):
            return f"`{wrapper.name}` checks or pads the sizes before it calls it"
        if isinstance(variant, OfOption) and _limits_option(call, variant, wrapper, applied):
            return f"`{wrapper.name}` looks at that option before it calls it"
        if isinstance(variant, OfValues) and _limits_values(call, variant, wrapper, applied):
            return f"`{wrapper.name}` computes or checks those values before it calls it"
    if pattern := _DOCUMENTED.get(type(variant)):
        for node in (each for tree in own_source(call.callee) for each in ast.walk(tree)):
            has_docstring = isinstance(node, (ast.ClassDef, ast.FunctionDef))
            if has_docstring and pattern.search(ast.get_docstring(node) or ""):  # type: ignore[arg-type]
                return "its docstring restricts its inputs"
    return None


def _passed(call: Call, position: object, applied: ast.Call) -> ast.expr | None:
    """The expression for an argument, where this call of it is the direct one."""
    is_plain = len(applied.args) == len(call.args)
    is_plain &= not any(isinstance(each, ast.Starred) for each in applied.args)
    is_known = is_plain and isinstance(position, int) and position < len(applied.args)
    return applied.args[position] if is_known else None  # type: ignore[call-overload]


def _sets_layout(
    call: Call, variant: OfLayout, wrapper: ast.FunctionDef, applied: ast.Call
) -> bool:
    if any(name in LAYOUT_FUNCTIONS for each in wrapper.decorator_list for name in names_in(each)):
        return True
    positions = [n for n, value in enumerate(call.args) if value == Slot(variant.index)]
    passed = _passed(call, positions[0] if positions else None, applied)
    if isinstance(passed, ast.Name) and passed.id not in _assigned(wrapper):
        # A parameter that goes straight through is guarded only by what is said of it.
        places: list[ast.AST] = [t for t in _tests(wrapper) if passed.id in names_in(t)]
    else:
        places = [wrapper]
    names = {name for place in places for name in names_in(place)}
    return any(name in LAYOUT_FUNCTIONS or name == "channels_last" for name in names) or (
        any("stride" in names_in(test) for test in _tests(wrapper))
    )


def _limits_size(variant: OfSize, wrapper: ast.FunctionDef) -> bool:
    if any(name in PADDING_FUNCTIONS for name in _called(wrapper)):
        return True
    sizes = set(_SIZES | {"len"})
    for node in ast.walk(wrapper):
        if isinstance(node, ast.Assign) and _SIZES & names_in(node.value):
            sizes.update(*map(names_in, node.targets))
        is_remainder = isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Mod, ast.BitAnd))
        if is_remainder and sizes & names_in(node):
            return True
    for node in (each for test in _tests(wrapper) for each in ast.walk(test)):
        if isinstance(node, ast.Compare) and not re.search(r"len\(\S+shape\)", ast.unparse(node)):
            are_sizes = [bool(sizes & names_in(side)) for side in (node.left, *node.comparators)]
            # That two sizes agree is kept by every variant but one that parts them.
            is_tie = all(are_sizes) and isinstance(node.ops[0], (ast.Eq, ast.NotEq))
            if any(are_sizes) and (variant.whole is not None or not is_tie):
                return True
    return False


def _limits_option(
    call: Call, variant: OfOption, wrapper: ast.FunctionDef, applied: ast.Call
) -> bool:
    passed = _passed(call, variant.key, applied)
    if passed is not None and not isinstance(passed, (ast.Name, ast.Attribute, ast.Constant)):
        return not isinstance(passed, ast.UnaryOp)  # It is computed, perhaps from the tensors.
    names = {name_of(call, variant.key), *(names_in(passed) if passed else ())} - {"self"}
    return bool(names & _assigned(wrapper).union(*map(names_in, _tests(wrapper))))


def _limits_values(
    call: Call, variant: OfValues, wrapper: ast.FunctionDef, applied: ast.Call
) -> bool:
    """The graph has told how a floating-point input was computed, but not what was asserted."""
    for position, value in enumerate(call.args):
        passed = _passed(call, position, applied)
        if isinstance(value, Slot) and value.index in variant.indices and passed is not None:
            is_computed = not isinstance(passed, ast.Name) or passed.id in _assigned(wrapper)
            if is_computed and not call.inputs[value.index].requires_grad:
                return True
            checks = [
                each for each in _tests(wrapper) if names_in(each) & {"all", "any", "min", "max"}
            ]
            if any(names_in(passed) & names_in(check) for check in checks):
                return True
    return False


def _tests(function: ast.FunctionDef) -> Iterator[ast.expr]:
    for node in ast.walk(function):
        if isinstance(node, (ast.Assert, ast.If, ast.IfExp)):
            yield node.test
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield node.value  # Such as `torch._check(...)`.


def _called(function: ast.FunctionDef) -> set[str]:
    calls = (node.func for node in ast.walk(function) if isinstance(node, ast.Call))
    return {ast.unparse(each).rpartition(".")[2] for each in calls}


def _assigned(function: ast.FunctionDef) -> set[str]:
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}
