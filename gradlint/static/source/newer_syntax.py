"""An outline of a file whose syntax is newer than the running Python's."""

from __future__ import annotations

import ast
import io
import tokenize
from collections.abc import Iterator, Mapping

import libcst as cst
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from gradlint.core.parsing import parse_quietly
from gradlint.static.limits import MAX_BRACKET_DEPTH, MAX_OPERATORS_IN_A_CHAIN


def outline_with_libcst(text: str) -> ast.Module | None:
    """The definitions, and the simple statements that `ast` can read; None for broken source."""
    try:
        if not _is_shallow(text):
            return None
        wrapper = MetadataWrapper(cst.parse_module(text), unsafe_skip_copy=True)
        outliner = _Outliner(wrapper.module, wrapper.resolve(PositionProvider))
        return ast.Module(list(outliner.statements(wrapper.module)), [])
    except (cst.ParserSyntaxError, cst.CSTValidationError, tokenize.TokenError):
        return None
    except (SyntaxError, RecursionError):
        return None


def _is_shallow(text: str) -> bool:
    chains = [0]
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.NEWLINE or token.string == ",":
            chains[-1] = 0
        elif token.string in (")", "]", "}") and len(chains) > 1:
            chains.pop()
        elif token.type == tokenize.OP or token.string in ("and", "or", "not", "if"):
            chains[-1] += 1
            chains += [0] if token.string in ("(", "[", "{") else []
        if sum(chains) > MAX_OPERATORS_IN_A_CHAIN or len(chains) > MAX_BRACKET_DEPTH:
            return False
    return True


class _Outliner:
    def __init__(self, module: cst.Module, positions: Mapping[cst.CSTNode, CodeRange]) -> None:
        self._code, self._positions = module.code_for_node, positions

    def statements(self, parent: cst.CSTNode) -> Iterator[ast.stmt]:
        for node in parent.children:
            if isinstance(node, cst.ClassDef | cst.FunctionDef):
                yield self._definition(node)
            elif isinstance(node, cst.BaseSmallStatement):
                yield from self._simple(node)
            elif not isinstance(node, cst.BaseExpression):
                yield from self.statements(node)

    def _definition(self, node: cst.ClassDef | cst.FunctionDef) -> ast.stmt:
        if isinstance(node, cst.ClassDef):
            bases = ", ".join(self._code(base.value) for base in node.bases)
            header = f"class {node.name.value}({bases})"
        else:
            listed = node.params
            rest = (*listed.kwonly_params, listed.star_arg, listed.star_kwarg)
            every = (*listed.posonly_params, *listed.params, *rest)
            names = ", ".join(p.name.value for p in every if isinstance(p, cst.Param))
            header = f"def {node.name.value}({names})"
        outline = parse_quietly(f"{header}: pass").body[0]
        assert isinstance(outline, ast.ClassDef | ast.FunctionDef)
        outline.body = list(self.statements(node.body))
        outline.decorator_list = [
            statement.value
            for decorator in node.decorators
            for statement in self._simple(decorator.decorator)
            if isinstance(statement, ast.Expr)
        ]
        where = self._positions[node]
        outline.lineno, outline.end_lineno = where.start.line, where.end.line
        outline.col_offset = where.start.column
        return outline

    def _simple(self, node: cst.CSTNode) -> list[ast.stmt]:
        start = self._positions[node].start
        opening = "if 1:\n" if start.column else "\n"
        try:
            tree = parse_quietly(opening + " " * start.column + self._code(node))
        except SyntaxError:
            return []
        first = ast.increment_lineno(tree, start.line - 2).body[0]
        return first.body if isinstance(first, ast.If) else [first]
