"""What a Triton kernel's source says about how it addresses memory."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

from gradlint.static.source.facts import last_name
from gradlint.static.source.scope import Scope, dotted_name

_BLOCK_POINTERS = ("make_block_ptr", "make_tensor_descriptor")


class KernelBody:
    def __init__(self, scope: Scope) -> None:
        assert isinstance(scope.node, ast.FunctionDef)
        self._scope = scope
        self.parameters = [each.arg for each in scope.node.args.args]
        defaults = zip(self.parameters[::-1], scope.node.args.defaults[::-1], strict=False)
        self.defaults = {name: v.value for name, v in defaults if isinstance(v, ast.Constant)}

    @property
    def loops_over_grid(self) -> bool:
        """Whether the kernel loops over its data, and so covers it with any number of programs."""
        return bool(self._calls("num_programs"))

    @functools.cached_property
    def block_sizes(self) -> list[str | int]:
        """The parameters and numbers that are the length of a block."""
        sizes = [size for call in self._calls("arange") for size in call.args[1:2]]
        for call in self._calls("make_block_ptr"):
            sizes += getattr(_argument(call, 4, "block_shape"), "elts", ())
        found = [getattr(size, "id", None) or getattr(size, "value", None) for size in sizes]
        return [size for size in found if isinstance(size, str | int)]

    @functools.cached_property
    def limits(self) -> set[str]:
        """The parameters that it compares offsets with, as in the mask `at < count`."""
        tests = [node for node in self._scope.nodes if isinstance(node, ast.Compare)]
        bounds = [test.comparators[0] for test in tests if isinstance(test.ops[0], ast.Lt)]
        return {bound.id for bound in bounds if isinstance(bound, ast.Name)} & {*self.parameters}

    def indexes(self, pointer: str) -> bool:
        """Whether it reads more than the first element."""
        return any(pointer in names and len(parts) > 1 for names, parts in self._reads)

    def assumes_unit_stride(self, pointer: str) -> bool:
        """Whether it reads neighbouring addresses, with no stride between them."""
        reads = [parts for names, parts in self._reads if pointer in names]
        return any(_called(part) in ("arange", *_BLOCK_POINTERS) for each in reads for part in each)

    @functools.cached_property
    def _reads(self) -> list[tuple[set[str], list[ast.expr]]]:
        """For each load, the names in its address and all the terms of that sum."""
        reads = [list(self._summands(c.args[0], set())) for c in self._calls("load") if c.args]
        for call in self._calls(*_BLOCK_POINTERS):
            base, strides = _argument(call, 0, "base"), _argument(call, 2, "strides")
            if base and strides:
                is_dense = any(isinstance(s, ast.Constant) for s in getattr(strides, "elts", ()))
                reads.append([*self._summands(base, set()), call if is_dense else strides])
        return [({p.id for p in parts if isinstance(p, ast.Name)}, parts) for parts in reads]

    def _summands(self, node: ast.expr, seen: set[str]) -> Iterator[ast.expr]:
        match node:
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                yield from self._summands(node.left, seen)
                yield from self._summands(node.right, seen)
            case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(value=inner, attr="to")):
                yield from self._summands(inner, seen)
            case ast.Name(id=name):
                if name not in seen:
                    seen.add(name)
                    if name in self.parameters or name not in self._assigned:
                        yield node
                    for value in self._assigned.get(name, ()):
                        yield from self._summands(value, seen)
            case _ if _called(node) not in _BLOCK_POINTERS:
                yield node

    @functools.cached_property
    def _assigned(self) -> dict[str, list[ast.expr]]:
        found: dict[str, list[ast.expr]] = {}
        for statement in self._scope.statements:
            match statement:
                case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                    pairs = list(zip(names, values, strict=False))
                case ast.Assign(targets=[target]) | ast.AugAssign(target=target, op=ast.Add()):
                    pairs = [(target, statement.value)]
                case ast.AugAssign(target=ast.Name(id=scaled), op=ast.Mult()):
                    found[scaled], pairs = [], []
                case _:
                    continue
            for name, value in pairs:
                if isinstance(name, ast.Name):
                    # Offsets that are scaled under their own name are no longer neighbours.
                    if name.id in _factors(value):
                        found[name.id] = []
                    found.setdefault(name.id, []).append(value)
        return found

    def _calls(self, *names: str) -> list[ast.Call]:
        return [call for call in self._scope.calls if _called(call) in names]


def _called(node: ast.expr) -> str:
    return last_name(node) if isinstance(node, ast.Call) else ""


def _argument(call: ast.Call, index: int, name: str) -> ast.expr | None:
    if index < len(call.args):
        return call.args[index]
    return next((each.value for each in call.keywords if each.arg == name), None)


def _factors(node: ast.expr) -> list[str | None]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return [dotted_name(node.left), dotted_name(node.right)]
    return []
