"""Entering a function: its decorators, its parameters and its body."""

from __future__ import annotations

import libcst as cst
from libcst.helpers import get_full_name_for_node

from gradlint.core.conventions import TRANSPARENT_DECORATORS
from gradlint.static.interpreter import expressions, statements
from gradlint.static.interpreter.machine import Machine, Unfollowable
from gradlint.static.values import Frame, Value

Function = cst.FunctionDef | cst.Lambda


def decorators(node: Function) -> list[str]:
    return [
        get_full_name_for_node(each.decorator) or "" for each in getattr(node, "decorators", ())
    ]


def is_transparent(node: Function) -> bool:
    return all(name in TRANSPARENT_DECORATORS for name in decorators(node))


def positional(node: Function) -> list[cst.Param]:
    return [*node.params.posonly_params, *node.params.params]


def enter(
    m: Machine,
    frame: Frame,
    node: Function,
    args: list[Value],
    keywords: dict[str, Value],
    rest: Value | None = None,
) -> Value:
    """Run the function in `frame`. `rest` is its `*args`, when their number is unknown."""
    m.frames.append(frame)
    try:
        _bind(m, node, args, dict(keywords), rest)
        if isinstance(node, cst.Lambda):
            return expressions.evaluate(m, node.body)
        statements.run(m, node.body)
        return frame.returned or m.const(None)
    finally:
        m.frames.pop()


def _bind(
    m: Machine, node: Function, args: list[Value], keywords: dict[str, Value], rest: Value | None
) -> None:
    names, listed = m.frame.names, positional(node)
    star, star_keywords = node.params.star_arg, node.params.star_kwarg
    names.update((p.name.value, value) for p, value in zip(listed, args, strict=False))
    if isinstance(star, cst.Param):
        names[star.name.value] = rest or m.sequence(args[len(listed) :])
    elif len(args) > len(listed):
        raise Unfollowable
    for parameter in (*listed[len(args) :], *node.params.kwonly_params):
        name = parameter.name.value
        if name in keywords:
            names[name] = keywords.pop(name)
        elif parameter.default is not None:
            m.handlers += 1
            try:
                names[name] = expressions.evaluate(m, parameter.default)
            finally:
                m.handlers -= 1
        else:
            raise Unfollowable
    if star_keywords:
        m.release(keywords.values(), node)
        names[star_keywords.name.value] = m.unknown(node, keywords.values())
    elif keywords:
        raise Unfollowable
