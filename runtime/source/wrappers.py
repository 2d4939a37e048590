"""The source of a callee, and of the functions that wrap it."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradlint.runtime import internals
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.source.definitions import definition_of, syntax_tree
from gradlint.runtime.source.origins import Origins


def forward_of(callee: Callee) -> Callable[..., Any]:
    """The function whose signature names the arguments."""
    if isinstance(callee.definition, type):
        forward: Callable[..., Any] = callee.definition.forward  # type: ignore[attr-defined]
        return forward
    if isinstance(callee.run, torch.nn.Module):
        return callee.run.forward
    return internals.implementation_of(callee.name) or callee.run


def own_source(callee: Callee) -> list[ast.AST]:
    """The syntax trees of a callee's definition, and of the functions in its file that it names."""
    targets = [callee.definition, inspect.unwrap(forward_of(callee))]
    found: list[ast.AST] = []
    for definition in filter(None, (definition_of(each) for each in targets if _has_source(each))):
        named = names_in(definition.outline)
        helpers = [each for each in _functions_in(definition.path) if each.name in named]
        found += [definition.outline, *(h for h in helpers if h.name not in _METHODS)]
    return list(dict.fromkeys(found))


_METHODS = ("forward", "backward", "apply", "setup_context")


def _has_source(target: object) -> bool:
    return inspect.isclass(target) or inspect.isroutine(target)


def wrappers_of(call: Call) -> list[tuple[ast.FunctionDef, ast.Call]]:
    """The functions that call it, or call one that does, each with that call.

    They are sought beside its definition and where it was called. A function without parameters is
    a program: it makes one input, and promises nothing of others.
    """
    callee = call.callee
    definition = definition_of(callee.definition) if callee.definition is not None else None
    lines = filter(None, (call.site.inner, call.site.line))
    paths = dict.fromkeys([*([definition.path] if definition else []), *(n.path for n in lines)])
    names = {f"{callee.short_name}.apply", callee.short_name}
    names.add(getattr(forward_of(callee), "__name__", "forward"))
    for path in paths:
        for node in ast.walk(syntax_tree(path)):
            if isinstance(node, ast.Assign) and _ends_in(node.value, names):
                names |= {ast.unparse(target) for target in node.targets}
    functions = [f for path in paths for f in _functions_in(path) if _is_wrapper(f)]
    direct = list(_calling(functions, names - set(_METHODS)))
    return [*direct, *_calling(functions, {f.name for f, _ in direct} - set(_METHODS))]


def _is_wrapper(function: ast.FunctionDef) -> bool:
    has_parameters = bool(function.args.args or function.args.vararg or function.args.posonlyargs)
    return has_parameters and not function.name.startswith("test")


def _calling(
    functions: list[ast.FunctionDef], names: set[str]
) -> Iterator[tuple[ast.FunctionDef, ast.Call]]:
    for function in functions:
        for node in ast.walk(function):
            if isinstance(node, ast.Call) and _ends_in(node.func, names):
                yield function, node


def _ends_in(node: ast.expr, names: set[str]) -> bool:
    if not isinstance(node, (ast.Name, ast.Attribute)):
        return False
    text = f".{ast.unparse(node)}".removesuffix(".default")
    return any(text.endswith(f".{name}") for name in names)


def _functions_in(path: str) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(syntax_tree(path)) if isinstance(node, ast.FunctionDef)]


def tests_for_none(name: str, tree: ast.AST) -> bool:
    """Whether the code asks if the variable or attribute is None."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare(left, _, [ast.Constant(None)]) if last_name(left) == name:
                return True
            case ast.Match(subject, cases) if last_name(subject) == name:
                if any(getattr(case.pattern, "value", True) is None for case in cases):
                    return True
    return False


def has_computed_default(callee: Callee, name: str) -> bool:
    """Whether forward, given None for an argument, computes it from the values of others."""
    trees = (node for tree in own_source(callee) for node in ast.walk(tree))
    for function in (each for each in trees if isinstance(each, ast.FunctionDef)):
        others = {each.arg for each in function.args.args} - {name, "ctx"}
        for node in ast.walk(function):
            match node:
                case ast.Assign([target], value) if last_name(target) == name:
                    defaults = [value]
                case ast.IfExp(_, first, second) if name in map(last_name, (first, second)):
                    defaults = [first, second]
                case _:
                    continue
            if any(Origins(function).of(each) & others for each in defaults):
                return True
    return False


def names_in(node: ast.AST) -> set[str]:
    """The names of all the variables and attributes in a syntax tree."""
    return {name for each in ast.walk(node) if (name := last_name(each))}


def last_name(node: ast.AST) -> str | None:
    """`mode` and `ctx.mode` are both `mode`."""
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", None)
