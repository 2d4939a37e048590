"""libcst's nodes, made from the outline in a fifth of the time that parsing the text again takes.

A sketch is the tree that libcst would give, without its layout: whitespace, comments, commas and
parentheses. A string in several parts, or with fields, is left empty, as nothing follows its text.
A sketch can be followed, and most of it located, but it cannot be rewritten.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst

# Beyond these, the parser's own limit on nesting must be asked.
_MAX_DEPTH, _MAX_PARSED_LENGTH = 40, 300
_ONE_STRING = re.compile(
    r"""[rRbBuU]{0,2}(?:("{3}|'{3})(?:[^\\]|\\.)*?\1"""
    r"""|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""",
    re.DOTALL,
)
_BINARY = {
    **{"Add": "Add", "Sub": "Subtract", "Mult": "Multiply", "Div": "Divide", "Mod": "Modulo"},
    **{"FloorDiv": "FloorDivide", "Pow": "Power", "MatMult": "MatrixMultiply"},
    **{"LShift": "LeftShift", "RShift": "RightShift"},
    **{name: name for name in ("BitAnd", "BitOr", "BitXor")},
}
_OTHERS = {
    **{"UAdd": "Plus", "USub": "Minus", "Invert": "BitInvert", "Eq": "Equal", "NotEq": "NotEqual"},
    **{"Lt": "LessThan", "LtE": "LessThanEqual", "Gt": "GreaterThan", "GtE": "GreaterThanEqual"},
    **{name: name for name in ("Not", "And", "Or", "Is", "IsNot", "In", "NotIn")},
}
_OPERATORS = {getattr(ast, a): getattr(cst, b)() for a, b in (_BINARY | _OTHERS).items()}
_AUGMENTED = {getattr(ast, a): getattr(cst, f"{b}Assign")() for a, b in _BINARY.items()}
# Shared, since a node that is left to its defaults makes whitespace of its own.
_SPACE, _LINE_END = cst.SimpleWhitespace(""), cst.TrailingWhitespace()
_DOT, _LEFT, _RIGHT = cst.Dot(), cst.LeftSquareBracket(), cst.RightSquareBracket()
# The name of an attribute, keyword or parameter is never evaluated, so it can be shared too.
_label = functools.lru_cache(maxsize=4096)(cst.Name)


class Unsketchable(Exception):
    """Syntax that is rare enough to be left to the parser."""


class Sketcher:
    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = lines
        self._outlines: dict[int, ast.AST] = {}
        self._depth = 0

    def __call__(self, node: ast.AST | None) -> Any:
        if node is None:
            return None
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise Unsketchable
        made = _HANDLERS.get(type(node), Sketcher.parsed)(self, node)
        self._depth -= 1
        self._outlines[id(made)] = node
        return made

    def twin(self, node: cst.CSTNode) -> ast.expr | ast.stmt | None:
        """The outline's node, where that starts and ends just as libcst's would."""
        outline = self._outlines.get(id(node))
        if isinstance(outline, ast.Tuple):
            text = self.text(outline)
            return None if text.startswith("(") or text.endswith(",") else outline
        is_compound = isinstance(node, cst.BaseCompoundStatement | cst.GeneratorExp)
        return outline if isinstance(outline, ast.expr | ast.stmt) and not is_compound else None

    def text(self, node: Any) -> str:
        # Columns count bytes.
        lines = [line.encode() for line in self._lines[node.lineno - 1 : node.end_lineno]]
        lines[-1] = lines[-1][: node.end_col_offset]
        return b"\n".join(lines)[node.col_offset :].decode()

    def parsed(self, node: ast.AST) -> cst.CSTNode:
        if len(text := self.text(node)) > _MAX_PARSED_LENGTH:
            raise Unsketchable
        if isinstance(node, ast.expr):
            return cst.parse_expression(f"({text})")
        if hasattr(node, "body") or hasattr(node, "cases"):
            raise Unsketchable
        line = cst.parse_statement(text)
        return cst.ensure_type(line, cst.SimpleStatementLine).body[0]

    def constant(self, node: ast.Constant) -> cst.CSTNode:
        kind = type(node.value)
        if node.value is None or kind is bool:
            return cst.Name(str(node.value))
        text = self.text(node)
        if kind in (int, float):
            return cst.Integer(text) if kind is int else cst.Float(text)
        if node.value is ...:
            return cst.Ellipsis()
        if kind not in (str, bytes):
            return self.parsed(node)
        first = _ONE_STRING.match(text)
        is_one = first and first.end() == len(text)
        return cst.SimpleString(text) if is_one else cst.FormattedString(())

    def call(self, node: ast.Call) -> cst.Call:
        given: list[ast.expr | ast.keyword] = [*node.args, *node.keywords]
        if node.args and node.keywords:
            given.sort(key=lambda each: (each.lineno, each.col_offset))
        args = [self._argument(each) for each in given]
        return cst.Call(self(node.func), args, (), (), _SPACE, _SPACE)

    def _argument(self, node: ast.expr | ast.keyword) -> cst.Arg:
        keyword, star = None, ""
        if isinstance(node, ast.keyword):
            keyword, star = (_label(node.arg), "") if node.arg else (None, "**")
            node = node.value
        elif isinstance(node, ast.Starred):
            node, star = node.value, "*"
        return cst.Arg(
            self(node),
            keyword,
            star=star,  # type: ignore[arg-type]
            whitespace_after_star=_SPACE,
            whitespace_after_arg=_SPACE,
        )

    def elements(self, node: ast.Tuple | ast.List) -> list[cst.BaseElement]:
        return [
            cst.StarredElement(self(each.value))
            if isinstance(each, ast.Starred)
            else cst.Element(self(each))
            for each in node.elts
        ]

    def subscript(self, node: ast.Subscript) -> cst.CSTNode:
        parts = [node.slice]
        if isinstance(node.slice, ast.Tuple):
            # `ast` gives the same for `x[(0, 1)]` as for `x[0, 1]`.
            if self.text(node.slice).startswith("("):
                return self.parsed(node)
            parts = node.slice.elts
        elements = []
        for part in parts:
            if isinstance(part, ast.Starred):
                return self.parsed(node)
            if isinstance(part, ast.Slice):
                bounds = cst.Slice(self(part.lower), self(part.upper), self(part.step))
                elements.append(cst.SubscriptElement(bounds))
            else:
                elements.append(cst.SubscriptElement(cst.Index(self(part))))
        return cst.Subscript(self(node.value), elements, _LEFT, _RIGHT, (), (), _SPACE)

    def boolean(self, node: ast.BoolOp) -> cst.CSTNode:
        result: cst.BaseExpression = self(node.values[0])
        for value in node.values[1:]:
            result = cst.BooleanOperation(result, _OPERATORS[type(node.op)], self(value))
        return result

    def comparison(self, node: ast.Compare) -> cst.Comparison:
        pairs = zip(node.ops, node.comparators, strict=True)
        links = [cst.ComparisonTarget(_OPERATORS[type(op)], self(right)) for op, right in pairs]
        return cst.Comparison(self(node.left), links)

    def clauses(self, node: ast.ListComp | ast.GeneratorExp) -> cst.CompFor:
        inner = None
        for each in reversed(node.generators):
            if each.is_async:
                raise Unsketchable
            tests = [cst.CompIf(self(test)) for test in each.ifs]
            inner = cst.CompFor(self(each.target), self(each.iter), tests, inner)
        assert inner is not None
        return inner

    def dictionary(self, node: ast.Dict) -> cst.Dict:
        pairs = zip(map(self, node.keys), map(self, node.values), strict=True)
        return cst.Dict(
            [cst.DictElement(k, v) if k else cst.StarredDictElement(v) for k, v in pairs]
        )

    def block(self, body: list[ast.stmt]) -> cst.BaseSuite:
        if self._lines[body[0].lineno - 1].encode()[: body[0].col_offset].strip():
            return cst.SimpleStatementSuite([self(each) for each in body])
        lines: list[Any] = []
        last_line = None
        for statement in body:
            node = self(statement)
            if statement.lineno == last_line:
                lines[-1].body.append(node)
            elif hasattr(statement, "body"):
                lines.append(node)
            else:
                lines.append(cst.SimpleStatementLine([node], (), _LINE_END))
            last_line = statement.end_lineno
        return cst.IndentedBlock(lines, _LINE_END)

    def otherwise(self, node: ast.If | ast.For | ast.While) -> Any:
        if not node.orelse:
            return None
        first = node.orelse[0]
        if isinstance(first, ast.If) and self._lines[first.lineno - 1].lstrip().startswith("elif"):
            return self(first)
        return cst.Else(self.block(node.orelse))

    def with_statement(self, node: ast.With) -> cst.With:
        items = [
            cst.WithItem(self(each.context_expr), self._as(self(each.optional_vars)))
            for each in node.items
        ]
        return cst.With(items, self.block(node.body))

    def _as(self, target: cst.Name | None) -> cst.AsName | None:
        return None if target is None else cst.AsName(target)

    def annotation(self, node: ast.expr | None) -> cst.Annotation | None:
        return None if node is None else cst.Annotation(self(node))

    def function(self, node: ast.FunctionDef) -> cst.FunctionDef:
        if getattr(node, "type_params", None):
            raise Unsketchable
        args, count = node.args, len(node.args.posonlyargs)
        listed = [*args.posonlyargs, *args.args]
        defaults = [*[None] * (len(listed) - len(args.defaults)), *args.defaults]
        positional = list(map(self._parameter, listed, defaults))
        bare_star = cst.ParamStar() if args.kwonlyargs else cst.MaybeSentinel.DEFAULT
        parameters = cst.Parameters(
            positional[count:],
            self._parameter(args.vararg, None, "*") if args.vararg else bare_star,
            list(map(self._parameter, args.kwonlyargs, args.kw_defaults)),
            self._parameter(args.kwarg, None, "**") if args.kwarg else None,
            positional[:count],
        )
        decorators = [cst.Decorator(self(each)) for each in node.decorator_list]
        returns = self.annotation(node.returns)
        name, body = cst.Name(node.name), self.block(node.body)
        return cst.FunctionDef(name, parameters, body, decorators, returns)

    def _parameter(self, node: ast.arg, default: ast.expr | None, star: str = "") -> cst.Param:
        return cst.Param(
            _label(node.arg),
            self.annotation(node.annotation),
            default=self(default),
            star=star,
            whitespace_after_star=_SPACE,
            whitespace_after_param=_SPACE,
        )


_HANDLERS: dict[type, Callable[[Sketcher, Any], cst.CSTNode]] = {
    ast.Name: lambda s, n: cst.Name(n.id),
    ast.Attribute: lambda s, n: cst.Attribute(s(n.value), _label(n.attr), _DOT),
    ast.Constant: Sketcher.constant,
    ast.JoinedStr: lambda s, n: cst.FormattedString(()),
    ast.Call: Sketcher.call,
    ast.Subscript: Sketcher.subscript,
    ast.Tuple: lambda s, n: cst.Tuple(s.elements(n), (), ()),
    ast.List: lambda s, n: cst.List(s.elements(n), _LEFT, _RIGHT),
    ast.BinOp: lambda s, n: cst.BinaryOperation(s(n.left), _OPERATORS[type(n.op)], s(n.right)),
    ast.UnaryOp: lambda s, n: cst.UnaryOperation(_OPERATORS[type(n.op)], s(n.operand)),
    ast.BoolOp: Sketcher.boolean,
    ast.Compare: Sketcher.comparison,
    ast.IfExp: lambda s, n: cst.IfExp(s(n.test), s(n.body), s(n.orelse)),
    ast.ListComp: lambda s, n: cst.ListComp(s(n.elt), s.clauses(n)),
    ast.GeneratorExp: lambda s, n: cst.GeneratorExp(s(n.elt), s.clauses(n)),
    ast.Dict: Sketcher.dictionary,
    ast.Pass: lambda s, n: cst.Pass(),
    ast.Expr: lambda s, n: cst.Expr(s(n.value)),
    ast.Assign: lambda s, n: cst.Assign(
        [cst.AssignTarget(s(target), _SPACE, _SPACE) for target in n.targets], s(n.value)
    ),
    ast.AugAssign: lambda s, n: cst.AugAssign(s(n.target), _AUGMENTED[type(n.op)], s(n.value)),
    ast.AnnAssign: lambda s, n: cst.AnnAssign(
        s(n.target), cst.Annotation(s(n.annotation)), s(n.value)
    ),
    ast.Return: lambda s, n: cst.Return(s(n.value)),
    ast.Raise: lambda s, n: cst.Raise(s(n.exc), n.cause and cst.From(s(n.cause))),
    ast.Assert: lambda s, n: cst.Assert(s(n.test), s(n.msg)),
    ast.If: lambda s, n: cst.If(s(n.test), s.block(n.body), s.otherwise(n)),
    ast.For: lambda s, n: cst.For(s(n.target), s(n.iter), s.block(n.body), s.otherwise(n)),
    ast.While: lambda s, n: cst.While(s(n.test), s.block(n.body), s.otherwise(n)),
    ast.With: Sketcher.with_statement,
    ast.FunctionDef: Sketcher.function,
}
