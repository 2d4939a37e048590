"""The full check of a built-in where all is well, as a `Task` that shares its reads with others.

The replay must give the real outputs, a random projection must agree as `agree_quickly` demands,
and the real gradient must be the replay's in every element. It can only say yes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gradlint.runtime.evidence import Verdict
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.differences import noise_of, slope_and_bend
from gradlint.runtime.numerics.readings import Task, packed
from gradlint.runtime.numerics.step_search import QUICK_STEP, quick_tolerance
from gradlint.runtime.numerics.vectors import (
    Scale,
    as_real,
    projection,
    random_vector,
    scale_from,
)
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.flow import real_cotangent, real_outgoing
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.replay.rounding import rounding_tolerance
from gradlint.runtime.verify.checks import direct

_norm = torch.linalg.vector_norm


def applies(call: Call) -> bool:
    """Several outputs must be weighed against each other, which the full check does."""
    return len(call.outputs) == 1


def prove(call: Call, flow: ObservedGradients, guard: direct.Guard) -> Task[Verdict | None]:
    indices = call.differentiable
    scales = dict(zip(indices, map(scale_from, (yield direct.surveys(call))), strict=True))
    if (asked := direct.measured(call, guard, _measure, flow, scales)) is None:
        return None
    values = yield asked
    if not all(math.isfinite(value) for each in values for value in each):
        return None
    (change, slope, bend, centre, drift, recorded), *inputs = values
    rounding, noise = rounding_tolerance(call), noise_of(torch.float64, QUICK_STEP, bend, centre)
    if drift > tolerances.BETWEEN_RUNS * rounding * recorded or noise > QUICK_STEP.kink * slope:
        return None
    tolerance, resolutions = quick_tolerance(noise, slope), {}
    if abs(sum(claim for claim, *_ in inputs) - change) > tolerance:
        return None
    for index, (claim, reach, departure, expected) in zip(indices, inputs, strict=True):
        share = abs(claim) if abs(claim) * tolerances.QUICK_RESOLUTION > tolerance else reach
        if share * tolerances.QUICK_RESOLUTION <= tolerance or departure > rounding * expected:
            return None
        resolutions[index] = tolerance / share
    return direct.verdict_of(call, resolutions)


def _measure(
    replay: Replay, flow: ObservedGradients, scales: Mapping[int, Scale]
) -> list[Tensor] | None:
    """The numbers of the output, and then those of each input, in the order that `prove` names."""
    directions = {index: replay.direction(index, 0, scale=scales[index]) for index in scales}
    slope, bend = slope_and_bend(replay, directions, QUICK_STEP)
    centre, recorded = replay.centre(), as_real(replay.call.outputs[0].value())
    cotangent = random_vector(len(slope), slope.device, seed=2)
    sizes = map(_norm, (slope, bend, centre, centre - recorded, recorded))
    found = [packed([torch.dot(cotangent, slope), *sizes])]
    claimed, flowed = replay.vjp(cotangent), real_outgoing(replay, flow)
    expected = replay.vjp(real_cotangent(replay, flow))
    for index, direction in directions.items():
        gradients = (claimed[index], flowed[index], expected[index])
        present = [as_real(each) for each in gradients if each is not None]
        if len(present) < len(gradients):
            return None
        claim, real, clean = present
        sizes = map(_norm, (claim * as_real(direction), real - clean, clean))
        found.append(packed([projection(claim, direction), *sizes]))
    return found
