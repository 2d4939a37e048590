"""Tells from a quick look at its calls whether a function may reach a kernel, which few do."""

from __future__ import annotations

import ast
import re
import sys
import weakref
from collections.abc import Callable, Iterator

from gradlint.core.conventions import LAYOUT_FUNCTIONS
from gradlint.static.source.discover import FunctionDefinition
from gradlint.static.source.facts import last_name
from gradlint.static.source.project import Target
from gradlint.static.source.scope import Scope, dotted_name

MAX_DEPTH = 4

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "triton", "einops", "scipy"}
_PLAIN_DECORATOR = re.compile(
    r"staticmethod|classmethod|custom_[fb]wd|once_differentiable|^torch\."
)
# Helpers are shared, so each is searched once.
_callees: weakref.WeakKeyDictionary[Scope, list[str]] = weakref.WeakKeyDictionary()


def may_reach_kernel(definition: FunctionDefinition) -> bool:
    methods = [each for each in (definition.forward, definition.backward) if each]
    seen: set[Scope] = set()
    if any(_reaches(_takes_raw_memory, method, MAX_DEPTH, seen) for method in methods):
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
            if not isinstance(target, Scope) or _reaches(sees_to_layout, target, 2, set()):
                return True
    return False


def sees_to_layout(function: Scope) -> bool:
    """Whether the body makes a tensor contiguous, or tests that one is."""
    uses = (node for node in function.nodes if isinstance(node, ast.Call | ast.Attribute))
    return any(last_name(node) in LAYOUT_FUNCTIONS for node in uses)


def _takes_raw_memory(function: Scope) -> bool:
    return any(
        isinstance(call.func, ast.Subscript) or last_name(call) == "data_ptr"
        for call in function.calls
    )


def _global_callees(function: Scope) -> list[str]:
    if function not in _callees:
        _callees[function] = list(_find_global_callees(function))
    return _callees[function]


def _find_global_callees(function: Scope) -> Iterator[str]:
    for name in filter(None, dict.fromkeys(dotted_name(call.func) for call in function.calls)):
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


def _reaches(test: Callable[[Scope], bool], function: Scope, depth: int, seen: set[Scope]) -> bool:
    if function in seen:
        return False
    seen.add(function)
    if test(function):
        return True
    return depth > 0 and any(_reaches(test, f, depth - 1, seen) for f in _helpers(function))


def _calls_extension(function: Scope, depth: int) -> bool:
    if any(is_extension(function, name) for name in _global_callees(function)):
        return True
    return depth > 0 and any(_calls_extension(helper, depth - 1) for helper in _helpers(function))
