"""What each name is bound to in a module, class or function, read from the outline."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Iterator
from typing import NamedTuple

from gradlint.static.source.module import Module

Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_COMPOUND = {kind for kind in ast.stmt.__subclasses__() if {"body", "cases"} & {*kind._fields}}
_BINDS_ANY_NAME = ("globals", "locals", "vars", "exec")


class Import(NamedTuple):
    dotted: str
    level: int = 0


Binding = Import | Definition | ast.expr | None
"""An import, a definition, the expression assigned, or None for anything else."""


class Scope:
    def __init__(self, module: Module, node: ast.Module | Definition, parent: Scope | None) -> None:
        self.module, self.node, self.parent = module, node, parent
        self._children: dict[ast.AST, Scope] = {}

    def child(self, node: Definition) -> Scope:
        if node not in self._children:
            self._children[node] = Scope(self.module, node, self)
        return self._children[node]

    @property
    def qualified_name(self) -> str:
        if self.parent is None or isinstance(self.node, ast.Module):
            return self.module.name
        local = isinstance(self.parent.node, ast.FunctionDef | ast.AsyncFunctionDef)
        return f"{self.parent.qualified_name}{'.<locals>' * local}.{self.node.name}"

    @functools.cached_property
    def statements(self) -> list[ast.stmt]:
        return list(_flatten(self.node.body))

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        """All that is in the body, with the bodies of nested definitions."""
        return [node for statement in self.node.body for node in ast.walk(statement)]

    @functools.cached_property
    def calls(self) -> list[ast.Call]:
        return [node for node in self.nodes if isinstance(node, ast.Call)]

    @functools.cached_property
    def bindings(self) -> dict[str, list[Binding]]:
        """By name; star imports are under "*"."""
        found: dict[str, list[Binding]] = {}
        for statement in self.statements:
            for name, binding in _bound_by(statement):
                found.setdefault(name, []).append(binding)
        if isinstance(self.node, ast.FunctionDef | ast.AsyncFunctionDef):
            args = self.node.args
            for node in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg):
                if node is not None:
                    found.setdefault(node.arg, []).append(None)
        if not isinstance(self.node, ast.ClassDef):
            keyword = "global" if self.parent is None else "nonlocal"
            for name in self.module.names_declared(keyword):
                found.setdefault(name, []).append(None)
        return found

    def visible(self) -> Iterator[Scope]:
        """The scopes that a name used here is looked up in, innermost first."""
        scope: Scope | None = self
        while scope is not None:
            if scope is self or not isinstance(scope.node, ast.ClassDef):
                yield scope
            scope = scope.parent

    def may_bind(self, name: str) -> bool:
        """False only if using the name here is sure to raise NameError."""
        if hasattr(builtins, name) or name.startswith("__"):
            return True
        if any(name in scope.bindings or "*" in scope.bindings for scope in self.visible()):
            return True
        *_, top = self.visible()
        return not self.module.is_complete or any(_may_bind(node, name) for node in top.nodes)


def _may_bind(node: ast.AST, name: str) -> bool:
    """Whether the node is one of the rare ways to bind the name that `bindings` leaves out."""
    match node:
        case ast.NamedExpr(target=target):
            return target.id == name
        case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
            return node.name == name
        case ast.Call(func=ast.Name(id=callee)):
            return callee in _BINDS_ANY_NAME
    return type(node).__name__ == "TypeAlias" and dotted_name(getattr(node, "name", node)) == name


def dotted_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _flatten(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Every statement of one scope, through `if`, `try` and the like."""
    pending = body[::-1]
    while pending:
        statement = pending.pop()
        yield statement
        if type(statement) in _COMPOUND and not isinstance(statement, Definition):
            clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
            inner = [*getattr(statement, "body", ()), *(s for c in clauses for s in c.body)]
            inner += [*getattr(statement, "orelse", ()), *getattr(statement, "finalbody", ())]
            pending += reversed(inner)


def _bound_by(statement: ast.stmt) -> Iterator[tuple[str, Binding]]:
    targets: list[ast.expr] = []
    match statement:
        case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
            yield statement.name, statement
        case ast.Import():
            for alias in statement.names:
                root = alias.name.partition(".")[0]
                yield alias.asname or root, Import(alias.name if alias.asname else root)
        case ast.ImportFrom():
            for alias in statement.names:
                dotted = ".".join(part for part in (statement.module, alias.name) if part)
                yield alias.asname or alias.name, Import(dotted, statement.level)
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            yield name, statement.value
        case ast.Assign():
            targets = statement.targets
        case ast.AugAssign() | ast.For() | ast.AsyncFor():
            targets = [statement.target]
        case ast.With() | ast.AsyncWith():
            targets = [item.optional_vars for item in statement.items if item.optional_vars]
    for target in targets:
        for node in ast.walk(target):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id, None
