"""Which of a function's variables the value of an expression is computed from."""

from __future__ import annotations

import ast

from gradlint.runtime.source.usage import name_in

_OF_THE_TENSOR = frozenset({"shape", "size", "dtype", "device", "ndim", "dim", "numel"})
"""Attributes that say nothing of a tensor's values."""


class Origins:
    def __init__(self, function: ast.FunctionDef) -> None:
        self._sources: dict[str, set[str]] = {each.arg: set() for each in function.args.args}
        for node in ast.walk(function):
            if isinstance(node, ast.Assign):
                for target in _read_by(node.targets[0]):
                    self._sources.setdefault(target, set()).update(_read_by(node.value))

    def of(self, expression: ast.AST) -> set[str]:
        found = list(_read_by(expression))
        for name in found:
            found += self._sources.get(name, set()) - set(found)
        return set(found) & self._sources.keys() - {"self", "cls"}


def _read_by(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Attribute) and node.attr in _OF_THE_TENSOR:
        return set()
    if (name := name_in(node)) is not None:
        return {name}
    return set().union(*map(_read_by, ast.iter_child_nodes(node)))
