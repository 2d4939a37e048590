"""Variants in an option: each value that its type, its annotation or the source speaks of."""

from __future__ import annotations

import ast
import contextlib
import enum
import inspect
import re
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.replay.arguments import Arguments, Key, name_of
from gradlint.runtime.search.vary.variant import OfOption
from gradlint.runtime.source.wrappers import forward_of, last_name, own_source

_AXIS = re.compile(r"(\w+_)?(dims?|ax[ie]s)\d?")
_SIZE = re.compile(r"(head|hidden|embed|embedding|model|feature|in|out|input|output|n|num)_dims?")
_ACCURACY = re.compile(r"iter|steps|rounds|tol|eps")
"""A solver's gradient is only as right as these let its forward be."""
_REDUCTIONS = ("mean", "sum")
_SOME = 0.25
"""For a rate that is zero, and that the source treats apart once it is not."""


def names_an_axis(name: str) -> bool:
    return bool(_AXIS.fullmatch(name)) and not _SIZE.fullmatch(name)


def series(call: Call, arguments: Arguments, *, only_flags: bool) -> Iterator[Iterator[OfOption]]:
    source, parameters = own_source(call.callee), _parameters(call)
    given: dict[Key, Any] = dict(arguments.values)
    if call.callee.definition is None:
        names = {name_of(call, key) for key in given}
        defaults = {name: each.default for name, each in parameters.items() if name not in names}
        given |= {n: value for n, value in defaults.items() if value is not inspect.Parameter.empty}
    else:
        # `apply` takes no keywords, so only the first default can be passed by itself.
        following = parameters.get(name_of(call, len(call.args)))
        if following and following.default is not following.empty and not call.kwargs:
            given[len(call.args)] = following.default
    for key, value in given.items():
        name = name_of(call, key)
        if not only_flags or type(value) is bool:
            others = _others(name, value, parameters.get(name), source, arguments)
            yield _of_option(arguments, key, name, value, others)


def _of_option(
    arguments: Arguments, key: Key, name: str, value: object, others: Iterator[object]
) -> Iterator[OfOption]:
    seen = [value]
    for other in others:
        if other not in seen:
            seen.append(other)
            shown = other if isinstance(other, enum.Enum) else repr(other)
            yield OfOption(arguments.with_values({key: other}), f"`{name}={shown}`", key)


def _parameters(call: Call) -> dict[str, inspect.Parameter]:
    for evaluates in (True, False):
        with contextlib.suppress(Exception):  # An annotation may name what was never imported.
            return dict(inspect.signature(forward_of(call.callee), eval_str=evaluates).parameters)
    return {}


def _others(
    name: str,
    value: object,
    parameter: inspect.Parameter | None,
    source: Sequence[ast.AST],
    arguments: Arguments,
) -> Iterator[object]:
    stated: list[Any] = [*_annotated(parameter.annotation), parameter.default] if parameter else []
    stated += [each for tree in source for each in _compared_with(name, tree)]
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, enum.Enum):
        yield from type(value)
    elif isinstance(value, Slot):
        yield from [None] * any(each is None for each in stated)
    elif isinstance(value, int) and names_an_axis(name):
        yield from _axes(value, arguments)
    elif isinstance(value, (int, float)) and _ACCURACY.search(name):
        return
    elif isinstance(value, (int, float, str)) or value is None:
        kinds = (int, float) if isinstance(value, float) else (type(value),)
        for each in stated:
            if type(each) in kinds:
                yield float(each) if isinstance(value, float) else each
            elif value is None and isinstance(each, (str, enum.Enum)):
                yield each
        if value in _REDUCTIONS and name == "reduction":
            yield from _REDUCTIONS
        if value == 0 and isinstance(value, float) and any(_tests_zero(name, t) for t in source):
            yield _SOME


def _axes(value: int, arguments: Arguments) -> Iterator[int]:
    tensors = arguments.tensors.values()
    # An index that is out of range for another axis ends a GPU's context.
    if not any(t.dtype in (torch.int64, torch.int32) and not t.is_cpu for t in tensors):
        rank = max((tensor.dim() for tensor in tensors), default=0)
        yield from range(-rank, 0) if value < 0 else range(rank)
        yield value + rank if value < 0 else value - rank


def _annotated(annotation: Any) -> Iterator[object]:
    if typing.get_origin(annotation) is typing.Literal:
        yield from typing.get_args(annotation)
    elif annotation is type(None):
        yield None
    elif type(None) in typing.get_args(annotation):
        for each in typing.get_args(annotation):
            yield from _annotated(each)


def _compared_with(name: str, tree: ast.AST) -> Iterator[Any]:
    for node in ast.walk(tree):
        operands: Sequence[ast.AST] = ()
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            is_ordering = isinstance(node.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE))
            operands = sides if name in map(last_name, sides) and not is_ordering else ()
        elif isinstance(node, ast.Match) and last_name(node.subject) == name:
            patterns = [each for case in node.cases for each in ast.walk(case.pattern)]
            yield from (each.value for each in patterns if isinstance(each, ast.MatchSingleton))
            operands = [each.value for each in patterns if isinstance(each, ast.MatchValue)]
        for operand in operands:
            with contextlib.suppress(ValueError, TypeError):
                literal = ast.literal_eval(operand)
                is_many = isinstance(literal, (tuple, list, set))
                yield from sorted(literal, key=repr) if is_many else [literal]


def _tests_zero(name: str, tree: ast.AST) -> bool:
    for node in ast.walk(tree):
        if isinstance(node, (ast.If, ast.IfExp)):
            test = node.test
            if isinstance(test, ast.Compare) and getattr(test.comparators[0], "value", None) == 0:
                test = test.left
            if last_name(test) == name:
                return True
    return False
