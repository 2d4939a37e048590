"""Holds the gradient that flowed against a clean replay's."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, is_finite, magnitude
from gradlint.runtime.numerics.differentiable import Gradients
from gradlint.runtime.numerics.vectors import (
    as_real,
    flatten,
    random_vector,
    real_size,
    shaped_like,
)
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import Snapshot
from gradlint.runtime.replay import layout
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.replay.rounding import rounding_tolerance


class Match(enum.Enum):
    SAME = enum.auto()
    NOT_FINITE = enum.auto()
    """The incoming gradient was NaN or Inf, or the real step alone made such a value."""
    STALE = enum.auto()
    """An exact replay gives another gradient than the real step got."""
    LAYOUT = enum.auto()
    """The gradient depends on the incoming gradient's strides."""
    PRECISION = enum.auto()
    """An exact replay agrees with the real step, and a wider one does not."""


@dataclass(frozen=True)
class FlowResult:
    match: Match
    index: int = 0
    relative_gap: float = 0.0


def incoming_of(call: Call, flow: ObservedGradients) -> list[Tensor | None]:
    """What reached each output from outside the call."""
    incoming: list[Tensor | None] = []
    for index in range(len(call.outputs)):
        total = flow.incoming[index].value() if index in flow.incoming else None
        inner = _total(flow.internal.get(index, ()))
        incoming.append(total if total is None or inner is None else total - inner)
    return incoming


def real_cotangent(replay: Replay, flow: ObservedGradients) -> Tensor:
    """The same as one vector."""
    pairs = zip(incoming_of(replay.call, flow), replay.call.outputs, strict=True)
    return flatten([torch.zeros_like(output.like) if v is None else v for v, output in pairs])


def real_outgoing(replay: Replay, flow: ObservedGradients) -> Gradients:
    return {index: _total(flow.outgoing.get(index, ())) for index in replay.points}


def _total(parts: Sequence[Snapshot]) -> Tensor | None:
    return functools.reduce(torch.add, [part.value() for part in parts]) if parts else None


def check_flow(replay: Replay, flow: ObservedGradients, *, outputs_match: bool) -> FlowResult:
    """`outputs_match` says that the replay's outputs are those of the real call."""
    incoming = incoming_of(replay.call, flow)
    flowed = real_outgoing(replay, flow)
    if flow.is_partial:
        flowed = {index: gradient for index, gradient in flowed.items() if gradient is not None}
    yardstick = _Yardstick(replay, flow, incoming)
    if any(v is not None and not math.isfinite(as_real(v).sum()) for v in incoming):
        # A mask further on may wipe the bad values out, so the rest still matters.
        again = _vjp(Replay(replay.call, None, replay.on_run), incoming, keep_strides=True)
        is_same = all(_is_finite_alike(each, again[index]) for index, each in flowed.items())
        is_same = is_same and any(map(magnitude, flowed.values()))
        is_same = is_same and yardstick.departure(flowed, again) is None
        return FlowResult(Match.SAME if is_same else Match.NOT_FINITE)
    expected = _vjp(replay, incoming) if outputs_match else {}
    if any(not is_finite(g) and is_finite(expected.get(index)) for index, g in flowed.items()):
        return FlowResult(Match.NOT_FINITE)
    departure = yardstick.departure(flowed, expected) if outputs_match else None
    if outputs_match and departure is None:
        return FlowResult(Match.SAME)

    exact = Replay(replay.call, None, replay.on_run)
    again = _vjp(exact, incoming, keep_strides=True)
    repeated = _vjp(exact.at({}), incoming, keep_strides=True)
    jitter = {index: distance(again[index], repeated[index]) for index in again}
    if stale := yardstick.departure(flowed, again, jitter):
        return FlowResult(Match.STALE, *stale)
    if strided := yardstick.departure(again, _vjp(exact, incoming), jitter):
        return FlowResult(Match.LAYOUT, *strided)
    return FlowResult(Match.PRECISION, *departure) if departure else FlowResult(Match.SAME)


def _is_finite_alike(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first.to_dense().isfinite(), second.to_dense().isfinite())


def _vjp(
    replay: Replay, incoming: Sequence[Tensor | None], keep_strides: bool = False
) -> Gradients:
    run = replay.central_run()
    cotangents = [
        None if gradient is None else _cotangent(gradient, output, keep_strides)
        for gradient, output in zip(incoming, run.outputs, strict=True)
    ]
    return run.vjp(cotangents, retain_graph=not replay.call.callee.runs_foreign_code)


def _cotangent(gradient: Tensor, output: Tensor, keep_strides: bool) -> Tensor:
    if gradient.layout != torch.strided:
        return gradient.to(output.dtype, copy=True)
    if keep_strides:
        return layout.laid_out(gradient.to(output.dtype), gradient, with_context=True)
    return gradient.to(output.dtype, copy=True, memory_format=torch.contiguous_format)


class _Yardstick:
    """Decides whether two gradients are further apart than the call's precision explains."""

    def __init__(
        self, replay: Replay, flow: ObservedGradients, incoming: Sequence[Tensor | None]
    ) -> None:
        self._replay, self._flow, self._incoming = replay, flow, incoming
        self._tolerance = rounding_tolerance(replay.call)
        self._tiny = torch.finfo(replay.call.coarsest_dtype).tiny

    def departure(
        self, found: Gradients, expected: Gradients, jitter: dict[int, float] | None = None
    ) -> tuple[int, float] | None:
        for index, gradient in found.items():
            gap = distance(gradient, expected[index]) - tolerances.BETWEEN_RUNS * (
                jitter or {}
            ).get(index, 0.0)
            gap -= self._tiny * math.sqrt(self._replay.points[index].numel())
            size = magnitude(expected[index])
            if gap > self._tolerance * size:
                size = max(size, magnitude(self._uncancelled[index]))
                # A bias before a normalisation gets dust, whatever the incoming gradient is.
                largest = max(map(magnitude, self._uncancelled.values()))
                size = largest if size < tolerances.DUST * largest else size
                if gap > self._tolerance * size:
                    return index, gap / max(size, magnitude(gradient))
        return None

    @functools.cached_property
    def _uncancelled(self) -> Gradients:
        """The gradients under random signs: rounding error scales with these, however much the
        real terms cancel."""
        signed: list[Tensor | None] = []
        for index, gradient in enumerate(self._incoming):
            if gradient is not None:
                whole = self._flow.incoming[index].value()
                signs = random_vector(real_size(whole), whole.device, seed=3)
                gradient = shaped_like(as_real(whole) * signs, whole)
            signed.append(gradient)
        return _vjp(self._replay, signed)
