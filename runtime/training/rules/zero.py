"""A gradient is exactly zero, by an op that no update will change."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Parameter

from gradlint.core import ops
from gradlint.runtime.codes import zero_gradient
from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.record.backward_observer import BackwardObserver, ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay.flow import real_cotangent
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, Pass, grad_of
from gradlint.runtime.training.norms import norms_of
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_PASSES_SEARCHED = 4
_LEAST_STEPS, _STEPS_TO_BE_SURE = 2, 5
_LEAST_UNITS = 8
_PRODUCTS = frozenset("mul rmul imul matmul mm bmm linear einsum conv1d conv2d conv3d".split())
_NORMALISING = frozenset({"softmax", "log_softmax", "cross_entropy", "layer_norm"})
_SATURATING = ops.CLAMPS | {"relu", "relu6", "hardtanh", "threshold"}


@dataclass
class _Killer:
    line: Line | None
    cause: str
    cure: str
    leaves: list[Tensor]


class Zero(LoopRule):
    """Zeros without such an op are left alone: an idle expert, or a branch behind a zero gate."""

    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._killers: dict[Line | None, _Killer] = {}
        self._searches: collections.Counter[object] = collections.Counter()

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        self._searches[source.loss] += 1
        gradients = [g for g in source.leaves if g.is_parameter and not g.was_nonzero]
        zero = {}
        for gradient in gradients:
            leaf, norm = gradient.leaf(), source.norms()[gradient]
            # Squares underflow long before the values do.
            gradient.was_nonzero = norm != 0 or bool(grad_of(gradient).to_dense().any())  # type: ignore[union-attr]
            if not gradient.was_nonzero and isinstance(leaf, Parameter):
                zero[self.loop.provenances.bit_of(leaf)] = leaf
        if zero and self._searches[source.loss] <= _PASSES_SEARCHED:
            self._search(watch, zero)

    def after_twin_pass(self, watch: BackwardObserver) -> None:
        """The gradients are the real pass's, but only the twin shows the ops."""
        self._searches["twins"] += 1
        if self._searches["twins"] > _PASSES_SEARCHED:
            return
        unproven = {
            1 << bit: each
            for bit, each in self.loop.provenances.parameters.items()
            if each.grad is not None and not ((g := self.history.find(each)) and g.was_nonzero)
        }
        norms = norms_of([each.grad for each in unproven.values()])
        zero = {bit: unproven[bit] for bit, norm in zip(unproven, norms, strict=True) if norm == 0}
        if zero:
            self._search(watch, zero)

    def _search(self, watch: BackwardObserver, zero: dict[int, Parameter]) -> None:
        for call, flow in watch.flows.items():
            leaves: list[Tensor] = [
                leaf for bit, leaf in zero.items() if bit & call.provenance.live
            ]
            is_plain = call.callee.kind is Kind.BUILTIN and call.skip_reason is None
            if leaves and is_plain and call.site.line not in self._killers:
                with contextlib.suppress(ValuesLost, ReplayError, ReplayRefused):
                    if found := _how_it_kills(call, flow):
                        self._killers[call.site.line] = _Killer(call.site.line, *found, leaves)

    def _dead(self, killer: _Killer) -> list[Gradient]:
        gradients = filter(None, map(self.history.find, killer.leaves))
        return [gradient for gradient in gradients if not gradient.was_nonzero]

    def faults(self) -> Iterator[LoopFault]:
        blamed: set[Gradient] = set()
        for killer in self._killers.values():
            dead = [g for g in self._dead(killer) if g.steps >= _LEAST_STEPS and g not in blamed]
            if dead:
                blamed.update(dead)
                steps = min(gradient.steps for gradient in dead)
                message = (
                    f"the gradient of {{names}} is exactly zero in {steps} steps: {killer.cause}"
                )
                leaves = [gradient.leaf() for gradient in dead]
                yield LoopFault(
                    zero_gradient.RULE, message, killer.line, steps, leaves, help=killer.cure
                )

    @property
    def wants_more_steps(self) -> bool:
        dead = (gradient for killer in self._killers.values() for gradient in self._dead(killer))
        return any(0 < gradient.steps < _STEPS_TO_BE_SURE for gradient in dead)


def _how_it_kills(call: Call, flow: ObservedGradients) -> tuple[str, str] | None:
    """The cause and its cure."""
    name, op = call.callee.bare_name, f"`{call.callee.name}`"
    values = [call.inputs[index].snapshot.value() for index in call.differentiable]
    if not values or any(each.layout != torch.strided or not each.numel() for each in values):
        return None
    if name in _PRODUCTS and len(values) > 1 and not (values[0].any() or values[1].any()):
        return (
            f"both factors of {op} are zero, so each keeps the other there",
            "start one at random",
        )
    if name in _NORMALISING and _width(call, name, values[0]) == 1:
        return f"{op} is over a single element, and so constant", "check the axis, or use a sigmoid"
    # A hinge loss that is satisfied has one value for each sample, and is outside the model.
    is_layer = values[0].dim() > 1 and values[0].numel() >= _LEAST_UNITS
    if name in _SATURATING and is_layer and (call.site.module or name == "relu"):
        output = call.outputs[0].value()
        if output.min() == output.max() and not _passes_gradient(call, None):
            return (
                f"every unit of {op} is dead",
                "check the initialisation, or use a leaky activation",
            )
    sent = [part.value() for parts in flow.outgoing.values() for part in parts]
    is_flushed = bool(sent) and all(each.dtype is torch.float16 and not each.any() for each in sent)
    if is_flushed and _passes_gradient(call, flow):
        return (
            f"it underflows float16 in {op}",
            "scale the loss with a `GradScaler`, or use bfloat16",
        )
    return None


def _width(call: Call, name: str, value: Tensor) -> int:
    if name == "layer_norm":
        return math.prod(call.argument("normalized_shape"))
    implicit = int(value.dim() > 1) if name == "cross_entropy" else int(value.dim() not in (1, 3))
    axis = implicit if call.argument("dim") is None else call.argument("dim")
    return value.shape[axis] if isinstance(axis, int) and value.dim() else 0


def _passes_gradient(call: Call, flow: ObservedGradients | None) -> bool:
    """In float64, for the incoming gradient that flowed, or else for ones."""
    with leaving_no_trace(call):
        replay = Replay(call, torch.float64)
        cotangent = real_cotangent(replay, flow) if flow else torch.ones_like(replay.centre())
        return any(map(magnitude, replay.vjp(cotangent).values()))
