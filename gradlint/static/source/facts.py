"""Questions that rules ask about code which the interpreter does not follow, such as callers.

The syntax tree gives every answer. The text only says which parts of a large file to look at.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Container, Iterator

from gradlint.static.source.module import spans_any
from gradlint.static.source.scope import Definition, Scope, dotted_name

_MUTATOR = re.compile(r"\w+_|data|append|extend|insert|pop|clear|remove|reverse|sort")


def last_name(node: ast.AST) -> str:
    """The `c` of `a.b().c`, of `c`, and of a call of either."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def calls_any(function: Scope | None, names: Container[str]) -> bool:
    """Whether the body calls a function or method that has one of the names."""
    return function is not None and any(last_name(call) in names for call in function.calls)


def file_calls(scope: Scope, name: str) -> list[ast.Call]:
    """The calls, anywhere in the scope's file, of a function or method with this name."""
    calls = (node for _, node in nodes_near(scope, name) if isinstance(node, ast.Call))
    return [call for call in calls if last_name(call) == name]


def file_uses(scope: Scope, name: str) -> bool:
    """Whether the scope's file has a variable or an attribute with this name."""
    return any(last_name(node) == name for _, node in nodes_near(scope, name))


def file_passes_true(scope: Scope, keyword: str) -> bool:
    """Whether any call in the scope's file passes `keyword=True`."""
    return any(
        isinstance(node, ast.keyword) and node.arg == keyword and is_constant(node.value, True)
        for _, node in nodes_near(scope, keyword)
    )


def file_attributes(scope: Scope, name: str) -> list[ast.Attribute]:
    """Each `anything.name` in the scope's file."""
    nodes = (node for _, node in nodes_near(scope, name))
    return [node for node in nodes if isinstance(node, ast.Attribute) and node.attr == name]


def file_assigns(scope: Scope, attribute: str) -> bool:
    return any(isinstance(each.ctx, ast.Store) for each in file_attributes(scope, attribute))


def file_mutates(scope: Scope, name: str) -> bool:
    """Whether the scope's file changes the list or the tensor of this name in place."""
    return any(
        isinstance(node.ctx, ast.Store) or _MUTATOR.fullmatch(last_name(node))
        for _, node in nodes_near(scope, name)
        if isinstance(node, ast.Attribute | ast.Subscript) and last_name(node.value) == name
    )


def own_attributes(method: Scope, kind: type[ast.expr_context]) -> list[str]:
    """The attributes of its first parameter that a method reads (`Load`) or assigns (`Store`)."""
    assert isinstance(method.node, ast.FunctionDef)
    owner = [each.arg for each in (*method.node.args.posonlyargs, *method.node.args.args)][:1]
    attributes = (node for node in method.nodes if isinstance(node, ast.Attribute))
    return [a.attr for a in attributes if isinstance(a.ctx, kind) and dotted_name(a.value) in owner]


def is_constant(node: ast.AST, value: object) -> bool:
    return isinstance(node, ast.Constant) and node.value is value


def number_in(node: ast.AST | None) -> float | None:
    """The value of a literal number."""
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return number
    return None


def nodes_near(scope: Scope, *words: str) -> Iterator[tuple[Scope, ast.AST]]:
    """The nodes of the scope's file that span a line with one of the words, each with its scope."""
    *_, top = scope.visible()
    lines = top.module.lines_with(*words)
    pending: list[tuple[Scope, ast.AST]] = [(top, top.node)] if lines else []
    while pending:
        owner, node = pending.pop()
        yield owner, node
        inner = owner.child(node) if isinstance(node, Definition) else owner
        children = [child for child in ast.iter_child_nodes(node) if spans_any(child, lines)]
        pending += [(inner, child) for child in reversed(children)]
