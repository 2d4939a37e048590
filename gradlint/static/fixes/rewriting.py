"""What the fixes share: finding nodes, and changing a method without losing its comments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import libcst as cst

from gradlint.core.findings import Edit, Finding
from gradlint.static.events import Event
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source.module import SyntaxSite
from gradlint.static.source.scope import Scope

_Event = TypeVar("_Event", bound=Event)
_Item = TypeVar("_Item", cst.Arg, cst.BaseElement)


def event_at(
    function: FunctionModel, finding: Finding, kind: type[_Event]
) -> tuple[_Event, Path] | None:
    events = ((event, path) for path in function.paths for event in path.all(kind))
    return next((pair for pair in events if pair[0].site.location == finding.location), None)


def replacing(site: SyntaxSite, new: cst.CSTNode) -> tuple[Edit, ...]:
    return tuple(site.span.edits_for(_replace(site.span.node, {site.node: new})))


def descendants(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    yield node
    for child in node.children:
        yield from descendants(child)


def names_in(*nodes: cst.CSTNode) -> list[str]:
    """The variables that the code mentions, once for each mention."""
    every = [each for node in nodes for each in descendants(node)]
    labels = {each.attr for each in every if isinstance(each, cst.Attribute)}
    return [each.value for each in every if isinstance(each, cst.Name) and each not in labels]


def grouped(expression: cst.BaseExpression) -> cst.BaseExpression:
    """Parenthesised, unless it binds at least as tightly as a product."""
    is_product = isinstance(expression, cst.BinaryOperation) and isinstance(
        expression.operator, (cst.Multiply, cst.Divide, cst.MatrixMultiply, cst.Power)
    )
    is_tight = isinstance(expression, (cst.Name, cst.Attribute, cst.Call, cst.Subscript))
    if expression.lpar or is_product or is_tight:
        return expression
    return expression.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def appended(items: Sequence[_Item], more: Sequence[_Item]) -> list[_Item]:
    """The last comma may carry the line break before the closing bracket, so it stays last."""
    if not items:
        return list(more)
    *others, last = items
    is_needless = not others and not any(isinstance(n, cst.Newline) for n in descendants(last))
    *added, closing = more
    closing = closing if is_needless else closing.with_changes(comma=last.comma)
    return [*others, last.with_changes(comma=cst.MaybeSentinel.DEFAULT), *added, closing]


class _Replacer(cst.CSTTransformer):
    def __init__(self, replacements: Mapping[cst.CSTNode, cst.CSTNode]) -> None:
        super().__init__()
        self._replacements = replacements

    def on_leave(self, original_node: cst.CSTNodeT, updated_node: cst.CSTNodeT) -> cst.CSTNodeT:
        return self._replacements.get(original_node, updated_node)  # type: ignore[return-value]


def _replace(node: cst.CSTNodeT, replacements: Mapping[cst.CSTNode, cst.CSTNode]) -> cst.CSTNodeT:
    return cst.ensure_type(node.visit(_Replacer(replacements)), type(node))


class Method:
    """A method under repair. Statements are addressed by their place in its original body."""

    def __init__(self, scope: Scope) -> None:
        self._span = scope.module.span(scope.node)  # type: ignore[arg-type]
        self.node = cst.ensure_type(self._span.node, cst.FunctionDef)
        is_block = isinstance(self.node.body, cst.IndentedBlock)
        self.body: Sequence[cst.CSTNode] = self.node.body.body if is_block else ()
        self.replacements: dict[cst.CSTNode, cst.CSTNode] = {}
        self._inserted: dict[int, list[cst.CSTNode]] = {}
        self._removed: set[int] = set()

    @property
    def parameters(self) -> list[str]:
        """Without the `cls` of a classmethod."""
        listed = self.node.params
        names = [each.name.value for each in (*listed.posonly_params, *listed.params)]
        return names["classmethod" in names_in(*self.node.decorators) :]

    @property
    def first_statement(self) -> int:
        return int(self.node.get_docstring() is not None)

    def simple_statements(self) -> Iterator[tuple[int, cst.BaseSmallStatement]]:
        """The statements that stand alone on a line, outside any branch or loop."""
        for place, line in enumerate(self.body):
            if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1:
                yield place, line.body[0]

    def insert(self, place: int, code: str) -> None:
        self._inserted.setdefault(place, []).append(cst.parse_statement(code))

    def remove(self, place: int) -> None:
        self._removed.add(place)

    def edits(self) -> tuple[Edit, ...]:
        body: list[cst.CSTNode] = []
        comments: list[cst.EmptyLine] = []
        for place, statement in enumerate([*self.body, None]):
            kept = [] if statement is None else [_replace(statement, self.replacements)]
            if place in self._removed:
                line = cst.ensure_type(kept.pop(), cst.SimpleStatementLine)
                comments += line.leading_lines
                trailing = line.trailing_whitespace.comment
                comments += [cst.EmptyLine(comment=trailing)] if trailing else []
            for each in self._inserted.get(place, []) + kept:
                leading = [*comments, *getattr(each, "leading_lines", ())]
                body.append(each.with_changes(leading_lines=leading))
                comments = []
        block = cst.ensure_type(self.node.body, cst.IndentedBlock)
        block = block.with_changes(body=body, footer=[*comments, *block.footer])
        return tuple(self._span.edits_for(self.node.with_changes(body=block)))
