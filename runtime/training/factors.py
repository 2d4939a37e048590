"""Finds where the program multiplies or divides by the number of ranks."""

from __future__ import annotations

import ast
import collections
import contextlib
import math
from collections.abc import Sequence

from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.source import staging

_PRODUCTS = frozenset({"mul", "rmul", "imul"})
_QUOTIENTS = frozenset({"div", "truediv", "itruediv"})
_LINEAR = frozenset(
    """add radd iadd sub rsub isub neg sum mean getitem unbind iter stack cat clone to float double
    view reshape squeeze unsqueeze""".split()
)


def scalar_tail(maker: Call, watch: BackwardObserver) -> list[Call] | None:
    """The calls from here to the loss, if all they do is add up and scale: it is a loss already."""
    users: dict[Call, list[Call | None]] = collections.defaultdict(list)
    for link in watch.links():
        users[link.maker].append(link.user)
    tail, pending = {maker: None}, list(users[maker])
    while pending:
        if (call := pending.pop()) is None:
            return None
        is_scaling = call.callee.bare_name in _PRODUCTS | _QUOTIENTS and _constant(call) is not None
        if not (is_scaling or call.callee.bare_name in _LINEAR):
            return None
        pending += users[call] if call not in tail else []
        tail[call] = None
    return list(tail)


def divides_by(calls: Sequence[Call], divisors: Sequence[float]) -> bool:
    return any(
        math.isclose(_factor(call) * divisor, 1, rel_tol=1e-3) and not _is_a_half(call)
        for call in calls
        for divisor in divisors
        if divisor > 1
    )


def _is_a_half(call: Call) -> bool:
    """A literal half belongs to the formula, though there may be two ranks."""
    for node in staging.nodes_around(call.site.line) if call.site.line else ():
        if isinstance(node, ast.Constant) and node.value == 0.5:
            return True
        if isinstance(node, (ast.BinOp, ast.AugAssign)) and isinstance(node.op, ast.Div):
            divisor = node.right if isinstance(node, ast.BinOp) else node.value
            if isinstance(divisor, ast.Constant) and divisor.value == 2:
                return True
    return False


def multiplies_by(watch: BackwardObserver, ranks: int) -> bool:
    """A loss that is scaled up by any number may have the ranks folded into it."""
    return any(
        math.isclose(factor := _factor(call), ranks) or (factor > 1 and _is_scalar(call))
        for call in watch.flows
        if call.callee.bare_name in _PRODUCTS
    )


def _factor(call: Call) -> float:
    name = call.callee.bare_name
    constant = _constant(call) if name in _PRODUCTS | _QUOTIENTS else None
    return 1.0 if not constant else constant if name in _PRODUCTS else 1 / constant


def _constant(call: Call) -> float | None:
    numbers = [each for each in call.args if isinstance(each, (int, float))]
    constants = [item.snapshot for item in call.inputs if not item.differentiable]
    if numbers:
        return float(numbers[0])
    with contextlib.suppress(ValuesLost):
        if constants and constants[0].like.numel() == 1 and not constants[0].like.is_complex():
            return float(constants[0].value())
    return None


def _is_scalar(call: Call) -> bool:
    return all(output.like.numel() == 1 for output in call.outputs)
