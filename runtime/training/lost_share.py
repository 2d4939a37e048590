"""Measures the gradient that a cut loses, by differentiating the ops that ran outside the graph."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence

from torch import Tensor

from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.record.detours import Detour, Entry, Trait, Value
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay.flow import incoming_of
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.replay import UNRUNNABLE, Replay
from gradlint.runtime.training.pass_graph import PassGraph, maker_of


def lost_share(detour: Detour, entries: Sequence[Entry], graph: PassGraph) -> float | None:
    """The size of the lost gradient over that of the one which arrives where the value was cut.

    None if a part of the way cannot be replayed.
    """
    if any(each.trail.traits & Trait.UNRECORDED for each in entries):
        return None
    if not all(graph.flows[each.call].is_kept for each in entries):
        return None
    try:
        lost = _lost_gradients(detour, entries, graph)
        arriving = [
            incoming_of(maker, graph.flows[maker])[value[1]]
            for value in lost
            if isinstance(value, tuple) and (maker := value[0]) in graph.flows
        ]
    except UNRUNNABLE:
        return None
    if not (size := math.hypot(*map(magnitude, arriving))):
        return None
    parts = [gradient for value, gradient in lost.items() if maker_of(value) in graph.flows]
    return math.hypot(*map(magnitude, parts)) / size


def _lost_gradients(
    detour: Detour, entries: Sequence[Entry], graph: PassGraph
) -> dict[Value, Tensor]:
    gradients: dict[Value, Tensor] = {}

    def send(call: Call, incoming: Sequence[Tensor | None], inputs: dict[int, Value]) -> None:
        for index, gradient in _vjp(call, incoming, inputs).items():
            value = inputs[index]
            gradients[value] = gradients[value] + gradient if value in gradients else gradient

    for each in entries:
        if each.index is not None:
            incoming = incoming_of(each.call, graph.flows[each.call])
            send(each.call, incoming, {each.index: each.trail.value})
    # The source may itself lie on a branch that backward never ran, as in `x.mean().data`.
    unreached = [step for step in detour.ancestry if step.call not in graph.flows]
    for step in (*reversed(detour.steps), *unreached):
        if any(value in gradients for value in step.outputs):
            send(step.call, [gradients.pop(each, None) for each in step.outputs], dict(step.inputs))
    return gradients


def _vjp(
    call: Call, incoming: Sequence[Tensor | None], wanted: Collection[int]
) -> dict[int, Tensor]:
    """The gradients of the inputs in `wanted`, as if they had required one."""
    if call.callee.kind is not Kind.BUILTIN or call.skip_reason:
        raise ReplayRefused("only built-in ops are replayed with other inputs' gradients")
    inputs = [
        dataclasses.replace(item, requires_grad=index in wanted, differentiable=index in wanted)
        for index, item in enumerate(call.inputs)
    ]
    call = dataclasses.replace(call, inputs=inputs)
    with leaving_no_trace(call):
        run = Replay(call, None).run()
        cotangents = [
            None if gradient is None else gradient.to(output.dtype)
            for gradient, output in zip(incoming, run.outputs, strict=True)
        ]
        return {index: each for index, each in run.vjp(cotangents).items() if each is not None}
