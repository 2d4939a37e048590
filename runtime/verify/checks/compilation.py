"""Did compiled code give the gradient that its graph gives eagerly?

The eager graph stops gradients where the compiled one does, which finite differences cannot.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from gradlint.runtime.codes import compiled_gradient_mismatch
from gradlint.runtime.evidence import Evidence, Fault, failed, held
from gradlint.runtime.explain.wording import percent
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, is_finite, magnitude, sizes_of
from gradlint.runtime.numerics.differentiable import Gradients
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.flow import incoming_of, real_outgoing
from gradlint.runtime.replay.precision import reproduces
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.replay.rounding import rounding_tolerance

_MARGIN = 8
"""How many times the eager code's own rounding error a gap must be."""
_KINKS = 5e-3
"""Other rounding may put a few elements on the other side of a kink."""


def against_eager(replay: Replay, flow: ObservedGradients | None) -> Sequence[Evidence] | None:
    """None if the two cannot be compared: they give other outputs, or no finite gradient flowed."""
    call = replay.call
    if flow is None or flow.is_mixed or flow.is_lost:
        return None
    eager = dataclasses.replace(call, callee=dataclasses.replace(call.callee, exact=None))
    narrow = Replay(eager, None, replay.on_run)
    flowed = real_outgoing(narrow, flow)
    expected = _gradients(narrow, flow)
    if expected is None or not all(map(is_finite, (*flowed.values(), *expected.values()))):
        return None
    sizes = sizes_of(expected)
    asked = [i for i, each in flowed.items() if each is not None or not flow.is_partial]
    gaps = {
        i: distance(flowed[i], expected[i]) / (max(sizes[i], magnitude(flowed[i])) or 1.0)
        for i in asked
    }
    tolerance = tolerances.BETWEEN_RUNS * rounding_tolerance(call)
    if max(gaps.values(), default=0.0) <= tolerance:
        return [held(resolution=tolerance)]
    # Fused kernels round less often, so they may be nearer to float64 than eager code is.
    if (wide := _gradients(Replay(eager, torch.float64, replay.on_run), flow)) is None:
        return None
    for index in sorted(gaps, key=gaps.__getitem__, reverse=True):
        allowed = _MARGIN * distance(expected[index], wide[index]) + _KINKS * sizes[index]
        if gaps[index] > tolerance and distance(flowed[index], wide[index]) > allowed:
            return [failed(_fault(call, index, gaps[index]))]
    return [held(resolution=max(_KINKS, *gaps.values()))]


def _gradients(replay: Replay, flow: ObservedGradients) -> Gradients | None:
    run = replay.run()
    if not reproduces(replay.call, run):
        return None
    pairs = zip(incoming_of(replay.call, flow), run.outputs, strict=True)
    return run.vjp([None if v is None else v.to(output.dtype, copy=True) for v, output in pairs])


def _fault(call: Call, index: int, gap: float) -> Fault:
    item = call.inputs[index]
    kind = "a parameter" if item.is_parameter else "an input"
    name = f"`{item.name}`" if item.name else f"{kind} of shape {list(item.snapshot.like.shape)}"
    message = f"the compiled gradient of {name} is {percent(gap)} from the eager one"
    return Fault(compiled_gradient_mismatch.RULE, message, {"relative_gap": gap})
