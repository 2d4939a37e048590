"""A source file, and the pieces of it that libcst has read.

`ast` is fast, so it validates the file and says where each definition lies. libcst, which the
model is built from, then parses only the definitions and expressions that are asked for.
"""

from __future__ import annotations

import ast
import bisect
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from gradlint.core.findings import Edit, Location
from gradlint.core.parsing import parse_quietly
from gradlint.static.limits import refuse_deep_nesting

if TYPE_CHECKING:
    import libcst as cst
    from libcst.metadata import CodeRange

    from gradlint.static.source.project import Project


class Module:
    def __init__(self, project: Project, path: str, name: str, text: str) -> None:
        """Raises SyntaxError if neither parser can read the text."""
        self.project, self.path, self.name, self.text = project, path, name, text
        self.lines = text.split("\n")
        # An outline of syntax that is newer than this Python lacks some statements.
        self.tree, self.is_complete = _outline(text)
        self._spans: dict[ast.AST, Span] = {}
        self._declared: dict[str, list[str]] = {}

    def span(self, outline: ast.stmt | ast.expr) -> Span:
        if outline not in self._spans:
            self._spans[outline] = Span(self, outline)
        return self._spans[outline]

    def lines_with(self, *words: str) -> list[int]:
        """The lines that contain any of the words, in code or not: where to look in the tree."""
        lines = []
        for word in filter(None, words):
            line = 1
            for before in self.text.split(word)[:-1]:
                line += before.count("\n")
                lines.append(line)
        return sorted(lines)

    def names_declared(self, keyword: str) -> list[str]:
        """The names in all of the file's `global` statements, or all its `nonlocal` ones."""
        if keyword not in self._declared:
            kind = ast.Global if keyword == "global" else ast.Nonlocal
            lines = self.lines_with(f"{keyword} ")
            found: list[str] = []
            pending: list[ast.AST] = [self.tree] if lines else []
            while pending:
                node = pending.pop()
                if isinstance(node, ast.Global | ast.Nonlocal) and isinstance(node, kind):
                    found += node.names
                pending += [each for each in ast.iter_child_nodes(node) if spans_any(each, lines)]
            self._declared[keyword] = found
        return self._declared[keyword]

    def column(self, line: int, byte_offset: int) -> int:
        return len(self.lines[line - 1].encode()[:byte_offset].decode(errors="ignore"))


class Span:
    """One definition or expression, parsed by libcst with its columns kept."""

    def __init__(self, module: Module, outline: ast.stmt | ast.expr) -> None:
        import libcst as cst

        self.module = module
        decorators = getattr(outline, "decorator_list", [])
        first, last = min(n.lineno for n in (outline, *decorators)), outline.end_lineno or 0
        while decorators and not module.lines[first - 1].lstrip().startswith("@"):
            first -= 1
        lines = module.lines[first - 1 : last]
        if isinstance(outline, ast.expr):
            lines[-1] = lines[-1][: module.column(last, outline.end_col_offset or 0)]
            start = module.column(first, outline.col_offset)
            lines = ["(", " " * start + lines[0][start:], *lines[1:], ")"]
        else:
            lines = ["if 1:" if outline.col_offset else "", *lines]
        self._line_shift = first - 2
        text = "\n".join(lines) + "\n"
        refuse_deep_nesting(outline, text, module.path)
        try:
            self._tree = cst.parse_module(text)
        except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
            # Python has read this text, so the fault is not the user's.
            raise NotImplementedError(f"libcst cannot parse lines {first} to {last}") from error
        node: cst.CSTNode = self._tree.body[0]
        if isinstance(node, cst.If):
            node = node.body.body[0]
        elif isinstance(node, cst.SimpleStatementLine):
            node = cst.ensure_type(node.body[0], cst.Expr).value
        self.node = node

    @functools.cached_property
    def _positions(self) -> Mapping[cst.CSTNode, CodeRange]:
        from libcst.metadata import MetadataWrapper, PositionProvider

        return MetadataWrapper(self._tree, unsafe_skip_copy=True).resolve(PositionProvider)

    def locate(self, node: cst.CSTNode) -> Location:
        start, end = self._positions[node].start, self._positions[node].end
        first, last = start.line + self._line_shift, end.line + self._line_shift
        return Location(self.module.path, first, start.column + 1, last, end.column + 1)

    def edits_for(self, rewritten: cst.CSTNode) -> list[Edit]:
        """The lines to change, so that the span's node becomes `rewritten`."""
        import difflib

        import libcst as cst

        old = self._tree.code.split("\n")
        tree = self._tree.deep_replace(self.node, rewritten)
        new = cst.ensure_type(tree, cst.Module).code.split("\n")
        changes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        return [
            Edit(start + self._line_shift, end + self._line_shift, tuple(new[first:last]))
            for change, start, end, first, last in changes
            if change != "equal"
        ]


class SyntaxSite(NamedTuple):
    """A libcst node and where it is from: enough to point at it, or to rewrite it."""

    span: Span
    node: cst.CSTNode

    @property
    def location(self) -> Location:
        return self.span.locate(self.node)


def spans_any(node: ast.AST, lines: list[int]) -> bool:
    if not isinstance(node, (ast.stmt, ast.expr)):
        return True
    # A definition's own first line is the one after its decorators.
    first = (getattr(node, "decorator_list", None) or [node])[0].lineno
    index = bisect.bisect_left(lines, first)
    return index < len(lines) and lines[index] <= (node.end_lineno or 0)


def _outline(text: str) -> tuple[ast.Module, bool]:
    try:
        return parse_quietly(text), True
    except (RecursionError, MemoryError) as error:
        raise SyntaxError("the code is nested too deeply") from error
    except ValueError as error:
        raise SyntaxError(str(error)) from error
    except SyntaxError as error:
        from gradlint.static.source.newer_syntax import outline_with_libcst

        if (tree := outline_with_libcst(text)) is None:
            raise error from None
        return tree, False
