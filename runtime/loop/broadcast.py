"""A column of predictions meets a row of targets, so that each meets all."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable

from gradlint import ops
from gradlint.runtime.codes import (
    broadcast_target,
)
from gradlint.runtime.diagnose.source import location_of
from gradlint.runtime.loop.history import GradientHistory, Pass
from gradlint.runtime.loop.rule import LoopRule
from gradlint.runtime.loop.wording import LoopFault
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.watch import Watch
from gradlint.runtime.sites import Line

_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_PAIRING = frozenset({"sub", "rsub", "mul", "rmul"})
_ELEMENTWISE = _PAIRING | ops.CLAMPS | ops.EXTREMES | {"abs", "square", "pow", "neg", "exp"}
_ELEMENTWISE |= {"add", "radd", "div", "truediv", "sqrt"}
_ADDS_AN_AXIS = re.compile(r"None\s*\]|unsqueeze|newaxis|\.T\b|\.t\(\)")


class Broadcast(LoopRule):
    def __init__(self, history: GradientHistory) -> None:
        super().__init__(history)
        self._found: dict[Line | None, LoopFault | None] = {}

    def after_pass(self, source: Pass, watch: Watch) -> None:
        suspects = [c for c in watch.flows if c.site.line not in self._found and _pairs_up(c)]
        users: dict[Call, list[Call | None]] = collections.defaultdict(list)
        for link in watch.links() if suspects else ():
            users[link.maker].append(link.user)
        # Where several lines broadcast alike, the first is the one to edit.
        for call in sorted(suspects, key=lambda call: call.number):
            is_loss = _name(call) in _LOSSES
            is_fault = (is_loss or _is_only_averaged(call, users)) and not any(self._found.values())
            self._found[call.site.line] = _fault(call, source, is_loss) if is_fault else None

    def faults(self, *, may_go_on: bool) -> Iterable[LoopFault]:
        return filter(None, self._found.values())


def _name(call: Call) -> str:
    return call.callee.short_name.strip("_")


def _pairs_up(call: Call) -> bool:
    if _name(call) not in _LOSSES | _PAIRING or len(call.inputs) != 2:
        return False
    shapes = {tuple(item.snapshot.like.shape) for item in call.inputs}
    size = max(max(shape, default=0) for shape in shapes)
    # A target that was itself broadcast, outside the graph, arrives as a square.
    sides = [{(size, 1), (size,)}]
    sides += [{(size, size), side} for side in ((size, 1), (size,)) if _name(call) in _LOSSES]
    # Scores that are set against each other make a pairwise loss.
    first, second = (item.lineage.live for item in call.inputs)
    return size > 1 and shapes in sides and (_name(call) in _LOSSES or not first & second)


def _is_only_averaged(call: Call, users: dict[Call, list[Call | None]]) -> bool:
    """Whether the square is reduced whole. A pairwise loss masks it, or reduces it by rows."""
    for user in users[call]:
        if user is None or not user.outputs:
            return False
        if _name(user) in ("mean", "sum") and user.outputs[0].like.numel() == 1:
            continue
        constants = [item.snapshot.like for item in user.inputs if not item.differentiable]
        is_masked = any(each.dim() == 2 and min(each.shape) > 1 for each in constants)
        if _name(user) not in _ELEMENTWISE or is_masked or not _is_only_averaged(user, users):
            return False
    return bool(users[call])


def _fault(call: Call, source: Pass, is_loss: bool) -> LoopFault:
    first, second = (list(item.snapshot.like.shape) for item in call.inputs)
    location = location_of(call.site.line)
    is_spelt_out = location is not None and _ADDS_AN_AXIS.search(location.source_line())
    size = max(first + second)
    return LoopFault(
        broadcast_target.RULE,
        f"`{call.callee.name}` broadcasts {first} against {second}, so the loss averages all "
        f"{size} x {size} pairs",
        call.site.line,
        source.number,
        [gradient.leaf() for gradient in source.leaves if gradient.is_parameter],
        evidence={"shapes": [first, second]},
        is_note=bool(is_spelt_out) and not is_loss,
    )
