"""A source file, and the pieces of it that libcst has read.

`ast` is fast, so it validates the file and says where each definition lies. libcst, which the
model is built from, then parses only the definitions and expressions that are asked for. Until
there is something to rewrite, a sketch of them will do.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from gradlint.findings import Edit, Location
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
        self.tree, self._is_whole = _outline(text)
        self._spans: dict[tuple[ast.AST, bool], Span] = {}
        self._declared: dict[str, list[str]] = {}

    def span(self, outline: ast.stmt | ast.expr) -> Span:
        key = (outline, self.project.is_sketching and self._is_whole)
        if key not in self._spans:
            self._spans[key] = Span(self, *key)
        return self._spans[key]

    def names_declared(self, keyword: str) -> list[str]:
        """Those that follow `global` or `nonlocal` anywhere in the text."""
        if keyword not in self._declared:
            lists = re.findall(keyword + r" ([\w, ]+)", self.text)
            self._declared[keyword] = [name.strip() for each in lists for name in each.split(",")]
        return self._declared[keyword]

    def column(self, line: int, byte_offset: int) -> int:
        return len(self.lines[line - 1].encode()[:byte_offset].decode(errors="ignore"))


class NeedsLayout(Exception):
    """A sketch was asked for what only the parsed text can tell."""


class Span:
    """One definition or expression, parsed by libcst with its columns kept."""

    def __init__(self, module: Module, outline: ast.stmt | ast.expr, may_sketch: bool) -> None:
        import libcst as cst

        from gradlint.static.source.sketch import Sketcher, Unsketchable

        self.module = module
        self._parsed: cst.Module | None = None
        self._sketcher = Sketcher(module.lines)
        self.node: cst.CSTNode
        if may_sketch:
            with contextlib.suppress(Unsketchable, cst.ParserSyntaxError), _validation().off():
                self.node = self._sketcher(outline)
                return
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
            with _validation().off():
                self._parsed = cst.parse_module(text)
        except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
            raise SyntaxError("libcst cannot parse this", (module.path, first, 1, "")) from error
        node: cst.CSTNode = self._tree.body[0]
        if isinstance(node, cst.If):
            node = node.body.body[0]
        elif isinstance(node, cst.SimpleStatementLine):
            node = cst.ensure_type(node.body[0], cst.Expr).value
        self.node = node

    @property
    def _tree(self) -> cst.Module:
        if self._parsed is None:
            raise NeedsLayout
        return self._parsed

    @functools.cached_property
    def _positions(self) -> Mapping[cst.CSTNode, CodeRange]:
        from libcst.metadata import MetadataWrapper, PositionProvider

        return MetadataWrapper(self._tree, unsafe_skip_copy=True).resolve(PositionProvider)

    def locate(self, node: cst.CSTNode) -> Location:
        if self._parsed is None and (twin := self._sketcher.twin(node)):
            first, last, column = twin.lineno, twin.end_lineno or 0, self.module.column
            left, right = column(first, twin.col_offset), column(last, twin.end_col_offset or 0)
            return Location(self.module.path, first, left + 1, last, right + 1)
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


class _Validation:
    """libcst validates each node that it makes, for the sake of nodes built by hand. That is a
    third of the parse, and the outline has already shown this text to be valid.

    The switch is put in once, as each change to a class makes Python forget what it has learnt
    about the class's instances.
    """

    def __init__(self) -> None:
        from libcst import CSTNode

        validate, self._is_on = CSTNode.__post_init__, True

        def switched(node: CSTNode) -> None:
            if self._is_on:
                validate(node)

        CSTNode.__post_init__ = switched  # type: ignore[method-assign,assignment]

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True


_validation = functools.cache(_Validation)


class SyntaxSite(NamedTuple):
    """A libcst node and where it is from: enough to point at it, or to rewrite it."""

    span: Span
    node: cst.CSTNode

    @property
    def location(self) -> Location:
        return self.span.locate(self.node)


def parse_quietly(text: str) -> ast.Module:
    # Warnings about the checked code, such as invalid escapes, are not ours to print.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


def _outline(text: str) -> tuple[ast.Module, bool]:
    """With whether it has every statement, which one of newer syntax does not."""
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
