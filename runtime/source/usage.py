"""What the source does with each name, which hints at what it must be given."""

from __future__ import annotations

import ast
import collections
import enum
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch


class ArgumentRole(enum.Enum):
    TENSOR = enum.auto()
    INDEX = enum.auto()
    MASK = enum.auto()
    TENSORS = enum.auto()
    MODULE = enum.auto()
    MODULES = enum.auto()
    CALLABLE = enum.auto()
    SIZE = enum.auto()
    AXIS = enum.auto()
    SHAPE = enum.auto()
    NUMBER = enum.auto()
    FLAG = enum.auto()
    TEXT = enum.auto()
    MAPPING = enum.auto()
    DTYPE = enum.auto()
    DEVICE = enum.auto()
    NOTHING = enum.auto()


_OF_MODULES = frozenset({"parameters", "named_parameters", "forward", "training", "modules"})
_OF_MAPPINGS = frozenset({"get", "items", "keys", "pop"})
_OF_TEXTS = frozenset({"lower", "upper", "startswith", "endswith"})
_KEYWORDS = {
    "dim": ArgumentRole.AXIS,
    "axis": ArgumentRole.AXIS,
    "dtype": ArgumentRole.DTYPE,
    "device": ArgumentRole.DEVICE,
}
_CALLS = {"save_for_backward": ArgumentRole.TENSOR, "range": ArgumentRole.SIZE}
_AXES = r"[\[(]\s*((?:[\w*.+/ -]+\s*[,x]\s*)+[\w*.+/ -]+)\s*[\])]"


@dataclass
class Usage:
    roles: collections.Counter[ArgumentRole] = field(default_factory=collections.Counter)
    literals: list[object] = field(default_factory=list)
    """What it is compared with."""
    defaults: list[object] = field(default_factory=list)
    """What a parameter of this name defaults to, or is given, elsewhere."""
    shapes: list[tuple[int | str, ...]] = field(default_factory=list)
    aliases: set[str] = field(default_factory=set)


def name_in(node: ast.AST) -> str | None:
    """`x`, `self.x` and `ctx.x` are taken for the same thing."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return node.attr if node.value.id in ("self", "ctx", "cls") else None
    return node.id if isinstance(node, ast.Name) else None


class Usages:
    def __init__(self, scopes: Sequence[ast.AST], signatures: Mapping[str, Sequence[str]]) -> None:
        """`signatures` has the parameters of what the scopes may call, by the name called."""
        self._found: dict[str | None, Usage] = collections.defaultdict(Usage)
        self._signatures = signatures
        nodes = [node for scope in scopes for node in ast.walk(scope)]
        definitions = [each for each in nodes if isinstance(each, (ast.FunctionDef, ast.ClassDef))]
        self._docs = "\n".join(ast.get_docstring(each) or "" for each in definitions)
        for node in nodes:
            self._read(node)

    def of(self, name: str) -> Usage:
        """Together with the names that it is passed on as."""
        total, names = Usage(), [name]
        for each in names:
            usage = self._found[each]
            total.roles += usage.roles
            total.literals += usage.literals
            total.defaults += usage.defaults
            total.shapes += usage.shapes
            names += sorted(usage.aliases - set(names))
        documented = re.search(rf"(?m)^\W*(?:param )?{name}\b[^\n]*?{_AXES}", self._docs)
        if documented and not re.search("optional|Tensor|int|float", documented[1]):
            total.shapes.append(axes_of(re.split(r",| x ", documented[1])))
        total.aliases = set(names)
        return total

    def _note(self, node: ast.AST, role: ArgumentRole) -> None:
        self._found[name_in(node)].roles[role] += 1

    def _read(self, node: ast.AST) -> None:
        match node:
            case ast.Attribute(value, attribute):
                self._read_attribute(value, attribute)
            case ast.Call():
                self._read_call(node)
            case ast.Compare(left, _, comparators):
                self._read_comparison(left, comparators[0])
            case ast.Assign([target], value):
                self._read_assignment(target, value)
            case ast.If(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test):
                self._note(test, ArgumentRole.FLAG)
            case ast.For(_, iterated) | ast.comprehension(_, iterated):
                self._note(iterated, ArgumentRole.MODULES)
                self._note(iterated, ArgumentRole.TENSORS)
            case ast.BinOp(left, ast.MatMult(), right):
                self._note(left, ArgumentRole.TENSOR)
                self._note(right, ArgumentRole.TENSOR)
            case ast.arguments(_, args, defaults=defaults):
                for arg, default in zip(reversed(args), reversed(defaults), strict=False):
                    self._found[arg.arg].defaults += _constants([default])

    def _read_attribute(self, value: ast.AST, attribute: str) -> None:
        if attribute in _OF_MODULES:
            self._note(value, ArgumentRole.MODULE)
        elif attribute in _OF_MAPPINGS:
            self._note(value, ArgumentRole.MAPPING)
        elif attribute in _OF_TEXTS:
            self._note(value, ArgumentRole.TEXT)
        elif hasattr(torch.Tensor, attribute):
            self._note(value, ArgumentRole.TENSOR)

    def _read_call(self, call: ast.Call) -> None:
        self._note(call.func, ArgumentRole.CALLABLE)
        called = ast.unparse(call.func).removesuffix(".apply").rpartition(".")[2]
        for argument in call.args if called in _CALLS else ():
            self._note(argument, _CALLS[called])
        passed = list(zip(self._signatures.get(called, ()), call.args, strict=False))
        for keyword in call.keywords:
            if keyword.arg is None:
                self._note(keyword.value, ArgumentRole.MAPPING)
            elif keyword.arg in _KEYWORDS:
                self._note(keyword.value, _KEYWORDS[keyword.arg])
            elif called in self._signatures:
                passed.append((keyword.arg, keyword.value))
        for parameter, argument in passed:
            self._found[name_in(argument)].aliases.add(parameter)
            self._found[parameter].defaults += _constants([argument])

    def _read_comparison(self, left: ast.expr, right: ast.expr) -> None:
        listed = right.elts if isinstance(right, (ast.Tuple, ast.List, ast.Set)) else [right]
        literals = _constants(listed)
        self._found[name_in(left)].literals += literals
        ranked = re.fullmatch(
            r"(\w+)\.(?:ndim|n?dim\w*\(\))|len\((\w+)\.s\w+\W*\)", ast.unparse(left)
        )
        for rank in literals if ranked else ():
            if ranked and type(rank) is int and 0 < rank < 7:
                self._found[ranked[1] or ranked[2]].shapes.append(("n",) * rank)

    def _read_assignment(self, target: ast.expr, value: ast.expr) -> None:
        if (alias := name_in(target)) is not None:
            self._found[name_in(value)].aliases.add(alias)
        measured = re.fullmatch(r"(\w+)\.(?:shape|size\(\))", ast.unparse(value))
        if measured and isinstance(target, ast.Tuple):
            self._found[measured[1]].shapes.insert(0, ("n",) * len(target.elts))


def speaks_of_axes(scopes: Sequence[ast.AST]) -> bool:
    """Whether the code picks an axis, or leaves room for leading ones, as code for batches does."""
    for node in (each for scope in scopes for each in ast.walk(scope)):
        match node:
            case ast.keyword("dim" | "axis") | ast.UnaryOp(ast.USub(), ast.Constant(1)):
                return True
            case ast.Call(ast.Attribute(attr="sum" | "mean"), [ast.Constant(int()), *_]):
                return True
            case ast.Tuple([ast.Constant(value), *_]) if value is Ellipsis:
                return True
    return False


def kept_as_attributes(scope: ast.AST) -> Iterator[str]:
    for node in ast.walk(scope):
        match node:
            case ast.Assign([ast.Attribute()], ast.Name(name)):
                yield name
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, value in zip(targets, values, strict=False):
                    if isinstance(target, ast.Attribute) and isinstance(value, ast.Name):
                        yield value.id


def axes_of(words: Iterable[str]) -> tuple[int | str, ...]:
    """The axes of a shape as people write it: `(batch, 3, height, width)`."""
    return tuple(int(each) if each.strip().isdecimal() else "n" for each in words)


def _constants(nodes: Iterable[ast.expr]) -> list[object]:
    found: list[object] = []
    for node in nodes:
        match node:
            case ast.Constant(bool() | int() | float() | str() as value):
                found.append(value)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                found.append(-value)
    return found
