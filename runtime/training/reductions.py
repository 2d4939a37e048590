"""Finds the reductions that a loss adds up, and the gradient that reaches each of them.

That gradient, divided by the count that the reduction averaged over, is what one sample or token
weighs in the update.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradlint.runtime.record import ownership
from gradlint.runtime.record.backward_observer import Execution
from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.record.linear_forms import linear_terms
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.sites import Line
from gradlint.runtime.training.samples import Samples

_CLASSIFYING = frozenset({"cross_entropy", "nll_loss"})
_ERRORS = _CLASSIFYING | frozenset(
    """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy kl_div
    binary_cross_entropy_with_logits""".split()
)
_SIGNS = {**dict.fromkeys([*_ERRORS, "square", "pow", "abs", "norm"], 1.0), "log_softmax": -1.0}
_KEEPING_SIGN = frozenset("mean sum sqrt getitem gather squeeze view reshape".split())
_MOST_TERMS = 32


@dataclass(frozen=True)
class Term:
    key: object
    """Equal for the same reduction in different passes."""
    line: Line | None
    size: int
    """How many elements it was given, padding included."""
    count: float
    """How many of them count."""
    share: float
    """What they weigh together."""
    is_error: bool
    """The term adds an error to the loss, so a program that trains wants it to fall."""
    call: int
    """The number of its call, which a later pass may reach again."""

    @property
    def weight(self) -> float:
        return self.share / self.count


@dataclass
class _Reduction:
    key: object
    line: Line | None
    size: int
    is_mean: bool
    sign: float
    """Positive for an error, negative for a log-likelihood, and zero for anything else."""
    call: int


class Terms:
    """The terms of one backward pass. Their numbers stay on the device until they are needed."""

    is_whole: bool
    """The loss has no other parts."""

    def __init__(
        self,
        roots: Sequence[Node | None],
        seeds: Sequence[Tensor | None],
        executions: Sequence[Execution],
    ) -> None:
        self._reductions: list[_Reduction] = []
        numbers: list[Tensor | None] = []
        seen: collections.Counter[object] = collections.Counter()
        found, self.is_whole = _reductions_behind(roots, seeds, executions)
        for call, node, gradient in found:
            place = (call.site.line, call.site.inner)
            seen[place] += 1
            with contextlib.suppress(ValuesLost):
                size, count = _elements_of(call)
                name = call.callee.bare_name
                is_mean = name != "sum" and call.argument("reduction") != "sum"
                key, line = (place, seen[place]), call.site.line
                self._reductions.append(
                    _Reduction(key, line, size, is_mean, _sign_of(node), call.number)
                )
                numbers += [gradient.float(), None if count is None else count.float()]
        self.samples = Samples(numbers)

    def read(self) -> list[Term]:
        numbers, terms = self.samples.read(), []
        for each, gradient, counted in zip(
            self._reductions, numbers[::2], numbers[1::2], strict=True
        ):
            if gradient and (count := counted[0] if counted else each.size):
                share = gradient[0] if each.is_mean else gradient[0] * count
                is_error = each.sign * share > 0
                terms.append(
                    Term(each.key, each.line, each.size, count, share, is_error, each.call)
                )
        return terms


def _reductions_behind(
    roots: Sequence[Node | None], seeds: Sequence[Tensor | None], executions: Sequence[Execution]
) -> tuple[list[tuple[Call, Node, Tensor]], bool]:
    """Follows the arithmetic on scalars back from the loss, in the order in which backward ran."""
    reached = {
        root: seed.detach()
        for root, seed in zip(roots, seeds, strict=False)
        if root is not None and seed is not None and seed.numel() == 1
    }
    found: dict[Call, tuple[Call, Node, Tensor]] = {}
    is_whole = True
    for execution in executions:
        gradient, owner = reached.pop(execution.node, None), execution.owner
        if gradient is None or owner is None or owner.is_derived or gradient.is_complex():
            continue
        if (call := owner.call).is_released:
            continue
        if call.callee.bare_name in _ERRORS or _reduces(call):
            found.setdefault(call, (call, execution.node, gradient))
        elif all(call.inputs[index].snapshot.like.numel() == 1 for index in call.differentiable):
            for (node, _), total in zip(
                execution.node.next_functions, execution.totals, strict=False
            ):
                if node is not None and total is not None:
                    reached[node] = reached[node] + total if node in reached else total
        else:
            is_whole = False
    return [*found.values()] if len(found) <= _MOST_TERMS else [], is_whole


def _reduces(call: Call) -> bool:
    is_reduction = call.callee.bare_name in ("mean", "sum") and bool(call.inputs)
    return is_reduction and call.inputs[0].snapshot.like.numel() > 1


def _elements_of(call: Call) -> tuple[int, Tensor | None]:
    """How many elements a reduction was given and, if some may be padding, how many are not."""
    name, values = call.callee.bare_name, call.inputs[0].snapshot
    if name in _CLASSIFYING and isinstance(slot := call.argument("target"), Slot):
        target = call.inputs[slot.index].snapshot
        if not target.like.is_floating_point():
            return target.like.numel(), (
                target.value() != call.argument("ignore_index", -100)
            ).sum()
    if name == "sum" and values.like.layout == torch.strided:
        return values.like.numel(), (values.value() != 0).sum()
    return values.like.numel(), None


def _sign_of(node: Node | None) -> float:
    """Positive if a node computes a multiple of an error, negative if of a log-likelihood."""
    sign, latest = 1.0, None
    while node is not None and (owner := ownership.owner_of(node)) is not None:
        call, name = owner.call, owner.call.callee.bare_name
        if name in _SIGNS:
            return sign * _SIGNS[name]
        if name == "mul" and call.args == (Slot(0), Slot(0)):
            return sign
        if call is not latest and name not in _KEEPING_SIGN:
            terms = linear_terms(name, call.args, call.kwargs) or ()
            if len(terms) != 1:
                break
            sign *= terms[0][1]
        node, latest = node.next_functions[0][0] if node.next_functions else None, call
    return 0.0
