"""Tells from the text alone whether a function may reach a kernel, which few do."""

from __future__ import annotations

import ast
import re
import sys
import weakref
from collections.abc import Iterator

from gradlint.static.source.discover import FunctionDefinition, source_of
from gradlint.static.source.project import Target
from gradlint.static.source.scope import Scope, dotted_name

MAX_DEPTH = 4

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "triton", "einops", "scipy"}
_CALLEE = re.compile(r"(?<![\w.])(?<!def )([A-Za-z_][\w.]*)\(")
_RAW_MEMORY = re.compile(r"\[(?<=[\w)]\[).*\]\(|\.data_ptr\(")
_PLAIN_DECORATOR = re.compile(
    r"staticmethod|classmethod|custom_[fb]wd|once_differentiable|^torch\."
)
# Helpers are shared, so each is searched once.
_callees: weakref.WeakKeyDictionary[Scope, list[str]] = weakref.WeakKeyDictionary()


def may_reach_kernel(definition: FunctionDefinition) -> bool:
    methods = [each for each in (definition.forward, definition.backward) if each]
    seen: set[Scope] = set()
    if any(_mentions(_RAW_MEMORY, method, MAX_DEPTH, seen) for method in methods):
        return True
    # Of an extension that is given whole tensors, only the options in two calls can be compared.
    return len(methods) == 2 and all(_calls_extension(method, 2) for method in methods)


def is_helper(target: Target) -> bool:
    return isinstance(target, Scope) and isinstance(target.node, ast.FunctionDef)


def is_extension(scope: Scope, name: str) -> bool:
    """Whether a global name is a function with no source here, and from no well-known library."""
    target = scope.module.project.resolve(scope, name)
    if isinstance(target, str):
        is_op = target.startswith("torch.ops.") and not target.startswith("torch.ops.aten.")
        return is_op or target.partition(".")[0] not in _LIBRARIES
    head, dot, _ = name.partition(".")
    if target is not None or name.endswith(".apply") or not dot:
        return False
    return not isinstance(scope.module.project.resolve(scope, head), Scope)


def may_make_contiguous(function: Scope) -> bool:
    """Whether a decorator calls `contiguous`, or cannot be read."""
    outer = function.parent or function
    for decorator in getattr(function.node, "decorator_list", ()):
        name = dotted_name(decorator.func if isinstance(decorator, ast.Call) else decorator) or ""
        if not _PLAIN_DECORATOR.search(name):
            target = outer.module.project.resolve(outer, name)
            if isinstance(target, str) and target.partition(".")[0] in _LIBRARIES:
                continue
            if not isinstance(target, Scope) or _mentions(re.compile("contig"), target, 2, set()):
                return True
    return False


def _global_callees(function: Scope) -> list[str]:
    if function not in _callees:
        _callees[function] = list(_find_global_callees(function))
    return _callees[function]


def _find_global_callees(function: Scope) -> Iterator[str]:
    for name in dict.fromkeys(_CALLEE.findall(source_of(function))):
        head = name.partition(".")[0]
        owner = next((scope for scope in function.visible() if head in scope.bindings), None)
        if owner and (owner is not function or _is_defined_locally(function, head)):
            yield name


def _is_defined_locally(function: Scope, name: str) -> bool:
    return any(isinstance(each, tuple | ast.FunctionDef) for each in function.bindings[name])


def _helpers(function: Scope) -> Iterator[Scope]:
    for name in _global_callees(function):
        target = function.module.project.resolve(function, name)
        if isinstance(target, Scope) and is_helper(target):
            yield target


def _mentions(pattern: re.Pattern[str], function: Scope, depth: int, seen: set[Scope]) -> bool:
    if function in seen:
        return False
    seen.add(function)
    if pattern.search(source_of(function)):
        return True
    return depth > 0 and any(_mentions(pattern, f, depth - 1, seen) for f in _helpers(function))


def _calls_extension(function: Scope, depth: int) -> bool:
    if any(is_extension(function, name) for name in _global_callees(function)):
        return True
    return depth > 0 and any(_calls_extension(helper, depth - 1) for helper in _helpers(function))
