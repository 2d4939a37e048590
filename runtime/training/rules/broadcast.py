"""A column of predictions meets a row of targets, so that each meets all."""

from __future__ import annotations

import ast
import collections
import contextlib
from collections.abc import Iterable

import torch

from gradlint.core import ops
from gradlint.runtime.codes import broadcast_target
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.call import Call, Input
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.sites import Line
from gradlint.runtime.source import staging
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Pass
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_PAIRING = frozenset({"sub", "rsub", "mul", "rmul"})
_ELEMENTWISE = _PAIRING | ops.CLAMPS | ops.EXTREMES | {"abs", "square", "pow", "neg", "exp"}
_ELEMENTWISE |= {"add", "radd", "div", "truediv", "sqrt"}
_REDUCING = frozenset({"mean", "sum", "norm", "linalg_norm", "vector_norm"})
_OF_PAIRS = ops.CLAMPS | ops.EXTREMES | {"exp"}
_ADDING_AN_AXIS = frozenset({"unsqueeze", "newaxis", "T", "t"})


class Broadcast(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._found: dict[Line | None, LoopFault | None] = {}

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        suspects = [c for c in watch.flows if c.site.line not in self._found and _pairs_up(c)]
        users: dict[Call, list[Call | None]] = collections.defaultdict(list)
        for link in watch.links() if suspects else ():
            users[link.maker].append(link.user)
        # Where several lines broadcast alike, the first is the one to edit.
        for call in sorted(suspects, key=lambda call: call.number):
            is_loss = call.callee.bare_name in _LOSSES
            path = set() if is_loss else _ops_to_loss(call, users)
            is_fault = path is not None and not any(self._found.values())
            # A kernel or a hinge of all the differences is how pairwise losses are written.
            is_pairwise = "sub" in call.callee.bare_name and not _OF_PAIRS.isdisjoint(path or ())
            self._found[call.site.line] = (
                _fault(call, source, is_loss, is_pairwise) if is_fault else None
            )

    def faults(self) -> Iterable[LoopFault]:
        return filter(None, self._found.values())


def _pairs_up(call: Call) -> bool:
    name = call.callee.bare_name
    if name not in _LOSSES | _PAIRING or len(call.inputs) != 2:
        return False
    shapes = {tuple(item.snapshot.like.shape) for item in call.inputs}
    size = max(max(shape, default=0) for shape in shapes)
    # Scores that are set against each other make a pairwise loss.
    first, second = (item.provenance.live for item in call.inputs)
    if size < 2 or (first & second and name not in _LOSSES):
        return False
    if shapes in ({(size, size), (size, 1)}, {(size, size), (size,)}):
        return name in _LOSSES or ("sub" in name and any(map(_was_broadcast, call.inputs)))
    return shapes == {(size, 1), (size,)}


def _was_broadcast(target: Input) -> bool:
    """A square that was made of a column and a row, outside the graph, has a rank of two."""
    like = target.snapshot.like
    if target.differentiable or like.is_meta or like.dim() != 2 or min(like.shape) < 4:
        return False
    with contextlib.suppress(ValuesLost):
        corner = target.snapshot.value()[:8, :8].float().nan_to_num(0, 0, 0)
        return 0 < int(torch.linalg.matrix_rank(corner.cpu(), rtol=1e-4)) <= 2
    return False


def _ops_to_loss(call: Call, users: dict[Call, list[Call | None]]) -> set[str] | None:
    """The ops on the way, if the square is reduced whole. A pairwise loss masks it, weighs its
    rows, or reduces it by rows."""
    names: set[str] = set()
    for user in users[call]:
        if user is None or not user.outputs:
            return None
        if user.callee.bare_name in _REDUCING and user.outputs[0].like.numel() == 1:
            continue
        constants = [item.snapshot.like for item in user.inputs if not item.differentiable]
        # A choice between two computed values is no hinge.
        is_branch = (
            user.callee.bare_name in {"where", *ops.EXTREMES} and len(user.differentiable) == 2
        )
        is_masked = any(each.dim() == 2 and min(each.shape) > 1 for each in constants)
        if not (is_branch or (user.callee.bare_name in _ELEMENTWISE and not is_masked)):
            return None
        if (rest := _ops_to_loss(user, users)) is None:
            return None
        names |= rest if is_branch else {user.callee.bare_name, *rest}
    return names if users[call] else None


def _adds_an_axis(line: Line | None) -> bool:
    """Whether the line spells out the broadcast, with `unsqueeze`, a transpose or `[:, None]`."""
    for node in staging.nodes_around(line) if line else ():
        if isinstance(node, ast.Attribute) and node.attr in _ADDING_AN_AXIS:
            return True
        parts = getattr(node.slice, "elts", [node.slice]) if isinstance(node, ast.Subscript) else ()
        if any(isinstance(each, ast.Constant) and each.value is None for each in parts):
            return True
    return False


def _fault(call: Call, source: Pass, is_loss: bool, is_pairwise: bool) -> LoopFault:
    first, second = (list(item.snapshot.like.shape) for item in call.inputs)
    size = max(first + second)
    return LoopFault(
        broadcast_target.RULE,
        f"`{call.callee.name}` broadcasts {first} against {second}, so the loss averages all "
        f"{size} x {size} pairs",
        call.site.line,
        source.number,
        [gradient.leaf() for gradient in source.leaves if gradient.is_parameter],
        evidence={"shapes": [first, second]},
        is_note=is_pairwise or (not is_loss and _adds_an_axis(call.site.line)),
    )
