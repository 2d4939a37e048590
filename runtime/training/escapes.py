"""Whether a value that left torch, by `item` or `numpy`, finds its way back into the loss.

No hook can follow a Python number, so this reads the source, and follows names. It tells a value
that is logged from one that is computed with.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gradlint.runtime.sites import Line, Origin, origin_of
from gradlint.runtime.source.definitions import syntax_tree

Name = tuple[object, str]
"""A variable with the function that owns it; attributes and functions belong to no one."""

_COLLECTING = frozenset({"append", "extend", "insert", "appendleft", "add", "update"})


@dataclass(frozen=True, eq=False)
class _Statement:
    node: ast.stmt
    expression: ast.AST
    owner: ast.FunctionDef | ast.AsyncFunctionDef | None
    path: str

    def covers(self, line: Line) -> bool:
        last = getattr(self.expression, "end_lineno", 0)
        return line.path == self.path and self.node.lineno <= line.number <= last

    def names(self, expression: ast.AST) -> set[Name]:
        found: set[Name] = set()
        for node in ast.walk(expression):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                found |= {((self.path, self.owner), node.id), (None, f"{node.id}()")}
            elif isinstance(node, ast.Attribute):
                found |= {(None, node.attr), (None, f"{node.attr}()")}
        return found

    @functools.cached_property
    def reads(self) -> set[Name]:
        return self.names(self.expression)

    @functools.cached_property
    def writes(self) -> set[Name]:
        node = self.node
        if isinstance(node, ast.Return) and self.owner is not None:
            return {(None, f"{self.owner.name}()")}
        targets: list[ast.AST] = [*getattr(node, "targets", ())]
        targets += [node.target] if hasattr(node, "target") else []
        call = node.value if isinstance(node, ast.Expr) else None
        if isinstance(call, ast.Call) and getattr(call.func, "attr", None) in _COLLECTING:
            targets.append(call.func.value)  # type: ignore[attr-defined]
        return {name for target in targets for name in self._bound(target)}

    def _bound(self, target: ast.AST) -> Iterator[Name]:
        if isinstance(target, ast.Name):
            yield ((self.path, self.owner), target.id)
        elif isinstance(target, ast.Attribute):
            yield (None, target.attr)
        elif isinstance(target, (ast.Subscript, ast.Starred)):
            yield from self._bound(target.value)
        for element in getattr(target, "elts", ()):
            yield from self._bound(element)


@functools.lru_cache(maxsize=64)
def _statements(path: str) -> list[_Statement]:
    found = []
    pending: list[tuple[ast.AST, ast.FunctionDef | ast.AsyncFunctionDef | None]]
    pending = [(syntax_tree(path), None)]
    while pending:
        node, owner = pending.pop()
        value = getattr(node, "value", None) or getattr(node, "iter", None)
        if isinstance(node, ast.stmt) and isinstance(value, ast.expr):
            found.append(_Statement(node, value, owner, path))
        owner = node if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) else owner
        pending += [(c, owner) for c in ast.iter_child_nodes(node) if not isinstance(c, ast.expr)]
    return found


class EscapeRoute:
    """The statements that compute with the value that left torch on one line."""

    def __init__(self, escape: Line, graph_lines: Collection[Line]) -> None:
        paths = {escape.path, *(line.path for line in graph_lines)}
        every = [s for p in paths if origin_of(p) is Origin.USER for s in _statements(p)]
        self._statements = {statement for statement in every if statement.covers(escape)}
        self._names: set[Name] = set()
        newest = self._statements
        while newest:
            self._names |= {name for statement in newest for name in statement.writes}
            newest = {s for s in every if s.reads & self._names} - self._statements
            self._statements |= newest
        # What a module's `forward` returns goes to whoever called the module, under no name.
        self._leaves_module = (None, "forward()") in self._names

    def covers(self, line: Line) -> bool:
        return any(statement.covers(line) for statement in self._statements)

    def reaches(self, lines: Collection[Line]) -> bool:
        return self._leaves_module or any(map(self.covers, lines))

    def is_added_at(self, line: Line) -> bool:
        """Whether the value may be the constant term of a sum on this line.

        With a literal among the terms, that is the constant, and the value only weighs another.
        """
        return any(
            statement.covers(line) and not _adds_literal(statement.expression)
            for statement in self._statements
        )


def _adds_literal(expression: ast.AST) -> bool:
    return any(
        isinstance(node, ast.BinOp)
        and isinstance(node.op, (ast.Add, ast.Sub))
        and ast.Constant in (type(node.left), type(node.right))
        for node in ast.walk(expression)
    )
