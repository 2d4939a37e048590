"""Turns instructions and definitions of the running program into spans of its source."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
import sys
import warnings
from dataclasses import dataclass
from types import CodeType
from typing import Any

from gradlint.core.findings import Location
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.sites import Line, Origin, origin_of


def _column(path: str, line: int, byte_offset: int) -> int:
    return len(linecache.getline(path, line).encode()[:byte_offset].decode(errors="ignore")) + 1


def span(path: str, line: int, start: int, end_line: int, end: int) -> Location:
    """From Python's own positions, which count bytes from zero."""
    return Location(path, line, _column(path, line, start), end_line, _column(path, end_line, end))


def whole_line(path: str, line: int) -> Location | None:
    text = linecache.getline(path, line).rstrip()
    if not text:
        return None
    return Location(path, line, len(text) - len(text.lstrip()) + 1, line, len(text) + 1)


def location_of(line: Line | None) -> Location | None:
    if line is None or (whole := whole_line(line.path, line.number)) is None:
        return None
    if sys.version_info >= (3, 11) and line.offset >= 0:
        positions = itertools.islice(line.code.co_positions(), line.offset // 2, None)
        first, last, start, end = next(positions, (None,) * 4)
        if first == last == line.number and start is not None and end is not None:
            return span(line.path, line.number, start, line.number, end)
    return whole


@functools.lru_cache(maxsize=32)
def syntax_tree(path: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def inference_block_around(location: Location) -> Location:
    """The `with` or decorator of `inference_mode`, whose switch no torch function mode is shown."""
    for node in ast.walk(syntax_tree(location.path)):
        switches = [*getattr(node, "decorator_list", ())]
        switches += [item.context_expr for item in getattr(node, "items", ())]
        for switch in switches:
            is_around = switch.lineno <= location.line <= getattr(node, "end_lineno", 0)
            if is_around and "inference_mode" in ast.unparse(switch):
                return whole_line(location.path, switch.lineno) or location
    return location


@dataclass(frozen=True)
class Definition:
    """Where a custom Function, or a custom op's backward, is written."""

    path: str
    outline: ast.ClassDef | ast.FunctionDef
    backward: ast.FunctionDef | None

    @property
    def is_editable(self) -> bool:
        return origin_of(self.path) is Origin.USER

    def contains(self, location: Location) -> bool:
        last = self.outline.end_lineno or self.outline.lineno
        return location.path == self.path and self.outline.lineno <= location.line <= last

    def header(self) -> Location | None:
        return whole_line(self.path, self.outline.lineno)

    def returned_gradient(self, slot: int | None) -> Location | None:
        """The expression that backward returns in a slot, or as near to it as can be told."""
        if self.backward is None:
            return self.header()
        returns = [n for n in ast.walk(self.backward) if isinstance(n, ast.Return) and n.value]
        if not returns or slot is None:
            return whole_line(self.path, self.backward.lineno)
        value = max(returns, key=lambda node: node.lineno).value
        if isinstance(value, ast.Tuple) and slot < len(value.elts):
            value = value.elts[slot]
        assert value is not None and value.end_lineno and value.end_col_offset is not None
        return span(
            self.path, value.lineno, value.col_offset, value.end_lineno, value.end_col_offset
        )


def _code_of(function: Any) -> CodeType | None:
    function = getattr(function, "func", function)
    code: CodeType | None = getattr(inspect.unwrap(function), "__code__", None)
    return code if code and origin_of(code.co_filename) in (Origin.USER, Origin.PACKAGE) else None


@functools.lru_cache(maxsize=256)
def definition_of(target: Any) -> Definition | None:
    """For a Function class, or a backward function. None where there is no source."""
    is_class = isinstance(target, type)
    methods = [getattr(target, n) for n in ("backward", "vjp", "forward")] if is_class else [target]
    code = next(filter(None, map(_code_of, methods)), None) if target is not None else None
    if code is None:
        return None
    around = [
        node
        for node in ast.walk(syntax_tree(code.co_filename))
        if isinstance(node, (ast.ClassDef, ast.FunctionDef))
        and min(n.lineno for n in [node, *node.decorator_list]) <= code.co_firstlineno
        and code.co_firstlineno <= (node.end_lineno or 0)
    ]
    if not around:
        return None
    innermost = around[-1]
    classes = [node for node in around if isinstance(node, ast.ClassDef) and is_class]
    is_backward = isinstance(innermost, ast.FunctionDef) and innermost.name != "forward"
    backward = innermost if is_backward and isinstance(innermost, ast.FunctionDef) else None
    return Definition(code.co_filename, classes[-1] if classes else innermost, backward)


def is_installed(callee: Callee) -> bool:
    """Whether a custom Function or op comes from an installed package."""
    definition = definition_of(callee.definition) if callee.is_custom else None
    return callee.is_custom and (
        callee.is_from_torch if definition is None else not definition.is_editable
    )
