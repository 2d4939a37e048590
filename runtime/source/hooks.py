"""Reads from a hook's source what becomes of a gradient after an in-place write to it."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from gradlint.runtime.sites import Line
from gradlint.runtime.source.definitions import syntax_tree

_Function = ast.FunctionDef | ast.Lambda
_Step = ast.stmt | ast.expr
_TORCH = frozenset({"torch", "F", "nn"})
_SINKS = frozenset("print setattr append extend update __setitem__ add_scalar info debug".split())
_BOUNDS = ("clamp", "clip", "min", "max", "where")
_SIGNS = frozenset({"sign", "sgn", "copysign", "copysign_"})
_ALIASES = frozenset({"data", "detach", "view", "view_as", "squeeze", "unsqueeze", "T", "t"})
_QUERIES = frozenset({"shape", "size", "numel", "ndim", "dim", "dtype", "device"})
_LARGEST_EPSILON = 1e-4


@dataclass(frozen=True)
class GradientUse:
    """What one function does with the gradient, from the statement that writes to it onwards."""

    is_recorded: bool = False
    """The gradient's new values are logged, printed or stored."""
    is_inline: bool = False
    """The write is a part of the very statement that records them."""
    is_returned: bool = False
    normalises: bool = False
    """The write takes a statistic of the gradient itself, with no bound as clipping has."""
    restores_sign: bool = False


@functools.lru_cache(maxsize=1024)
def use_at(line: Line, names: frozenset[str], callee: str | None) -> GradientUse:
    """`names` hold the gradient. `callee` is the helper that writes, if this line only calls it."""
    if (function := _function_at(line)) is None:
        return GradientUse()
    steps = _steps(function)
    at = [step for step in steps if step.lineno <= line.number <= (step.end_lineno or 0)]
    if not at:
        return GradientUse()
    write, written = at[0], set(names)
    earlier, later = steps[: steps.index(write)], steps[steps.index(write) + 1 :]
    outer = {
        name
        for node in ast.walk(function)
        if isinstance(node, ast.Global | ast.Nonlocal)
        for name in node.names
    }
    records: list[_Step] = []
    is_returned = False
    for step in (write, *later):
        if step is not write and not _mentions(step, written):
            continue
        if isinstance(step, ast.Return) or step is function.body:
            is_returned |= not _is_sink(step)
            records += [step] * (step is function.body and _may_record(step, names, callee))
        elif (targets := _local_targets(step)) and targets.isdisjoint(outer):
            written |= targets
        elif isinstance(step, ast.stmt) and not _is_write(step, names, callee, step is write):
            records.append(step)
    return GradientUse(
        is_recorded=bool(records),
        is_inline=write in records,
        is_returned=is_returned,
        normalises=_normalises(function, write, earlier, names),
        restores_sign=any(_calls(step) & _SIGNS for step in steps if step not in records),
    )


def is_rebound(line: Line, name: str) -> bool:
    """Whether a parameter may by now hold a tensor of the hook's own."""
    if (function := _function_at(line)) is None:
        return True
    return any(
        isinstance(step, ast.Assign | ast.AnnAssign)
        and step.lineno < line.number
        and name in _local_targets(step)
        and not _is_alias(step.value, name)
        for step in _steps(function)
    )


def _function_at(line: Line) -> _Function | None:
    found = [
        node
        for node in ast.walk(syntax_tree(line.path))
        if isinstance(node, _Function)
        and getattr(node, "name", "<lambda>") == line.code.co_name
        and node.lineno <= line.number <= (node.end_lineno or 0)
    ]
    return found[-1] if found else None


def _steps(function: _Function) -> list[_Step]:
    """A function's simple statements and the heads of its compound ones, in order."""

    def flatten(node: ast.AST) -> Iterator[_Step]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.FunctionDef | ast.ClassDef):
                continue
            if not isinstance(child, ast.expr) and hasattr(child, "body"):
                yield from flatten(child)
            elif isinstance(child, ast.stmt) or (
                isinstance(child, ast.expr) and node is not function
            ):
                yield child

    return [function.body] if isinstance(function, ast.Lambda) else list(flatten(function))


def _mentions(node: ast.AST, names: set[str] | frozenset[str]) -> bool:
    """Whether it reads their values, and not only a size."""
    if isinstance(node, ast.Attribute) and node.attr in _QUERIES:
        return False
    if isinstance(node, ast.Call) and _called(node) == "len":
        return False
    if isinstance(node, ast.Name):
        return node.id in names
    return any(_mentions(child, names) for child in ast.iter_child_nodes(node))


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _calls(node: ast.AST) -> set[str]:
    return {_called(each) for each in ast.walk(node) if isinstance(each, ast.Call)}


def _root(node: ast.AST) -> str | None:
    """`grad`, of `grad[0].data.abs_()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_alias(node: ast.AST | None, name: str) -> bool:
    if isinstance(node, ast.Call | ast.Subscript):
        return _is_alias(node.func if isinstance(node, ast.Call) else node.value, name)
    if isinstance(node, ast.Attribute):
        return (node.attr in _ALIASES or node.attr.endswith("_")) and _is_alias(node.value, name)
    return isinstance(node, ast.Name) and node.id == name


def _targets(step: _Step) -> list[ast.expr]:
    if isinstance(step, ast.AugAssign | ast.AnnAssign):
        return [step.target]
    targets = step.targets if isinstance(step, ast.Assign) else []
    return [each for target in targets for each in getattr(target, "elts", [target])]


def _local_targets(step: _Step) -> set[str]:
    targets = _targets(step)
    names = {target.id for target in targets if isinstance(target, ast.Name)}
    return names if len(names) == len(targets) else set()


def _is_write(step: _Step, names: frozenset[str], callee: str | None, is_current: bool) -> bool:
    """Whether it does nothing but change the gradient."""
    if targets := _targets(step):
        return all(_root(target) in names for target in targets)
    value = step.value if isinstance(step, ast.Expr) else step
    if isinstance(value, ast.ListComp):
        value = value.elt
        names |= {_root(value) or ""} if _is_in_place(value) else set()
    if not isinstance(value, ast.Call):
        return isinstance(step, ast.Assert | ast.Raise | ast.Delete)
    if _root(value) in names | _TORCH and _is_in_place(value):
        return True
    # The line of a write that holds no other call can only be the call that makes it.
    is_bare = not any(_calls(argument) for argument in (*value.args, *value.keywords))
    return is_current and (_called(value) == callee or is_bare)


def _is_in_place(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and (
        _called(node).endswith("_") or any(each.arg in ("out", "inplace") for each in node.keywords)
    )


def _is_sink(body: _Step) -> bool:
    """A lambda's call that plainly returns no gradient, such as `history.append(...)`."""
    return isinstance(body, ast.Call) and _called(body) in _SINKS


def _may_record(body: _Step, names: frozenset[str], callee: str | None) -> bool:
    """Whether a lambda hands the gradient to something other than torch."""
    parts = getattr(body, "values", None) or [body]
    return any(
        isinstance(part, ast.Call)
        and _root(part) not in names | _TORCH
        and not _is_write(part, names, callee, is_current=len(parts) == 1)
        for part in parts
    )


def _normalises(
    function: _Function, write: _Step, earlier: list[_Step], names: frozenset[str]
) -> bool:
    statistics, sources = set[str](), [write]
    for step in earlier:
        if _mentions(step, names | statistics) and (targets := _local_targets(step) - names):
            statistics |= targets
            sources.append(step)
    tests = [
        node.test
        for node in ast.walk(function)
        if isinstance(node, ast.If)
        and node.lineno <= write.lineno <= (node.end_lineno or 0)
        and _mentions(node.test, names | statistics)
    ]
    operands = [write.value] if isinstance(write, ast.AugAssign) else []
    operands += [
        argument
        for node in ast.walk(write)
        if isinstance(node, ast.Call) and _is_in_place(node)
        for argument in (node.args[1:] if _root(node) in _TORCH else node.args)
    ]
    is_bounded = any(_is_bound(node) for each in (*sources, *tests) for node in ast.walk(each))
    return not is_bounded and any(_mentions(each, names | statistics) for each in operands)


def _is_bound(node: ast.AST) -> bool:
    """A limit as clipping has, and not a mere guard against division by zero."""
    if isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot):
        limits = [node.left, *node.comparators]
    elif isinstance(node, ast.Call) and _called(node).startswith(_BOUNDS):
        is_reduction = isinstance(node.func, ast.Attribute) and _called(node) in ("min", "max")
        limits = [] if is_reduction else [*node.args, *(each.value for each in node.keywords)]
    else:
        return False
    numbers = [each.value for each in limits if isinstance(each, ast.Constant)]
    is_guard = bool(numbers) and all(
        isinstance(number, int | float) and number <= _LARGEST_EPSILON for number in numbers
    )
    return bool(limits) and not is_guard
