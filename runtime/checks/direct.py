"""The cheapest proof: the gradient that really flowed, held directly against two evaluations.

It can only say yes. A kink, a stale value or a wrong formula all show as a gap, and telling them
apart is left to the full check.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import rounding_tolerance
from gradlint.runtime.numerics.differentiable import Gradients
from gradlint.runtime.numerics.vectors import inner, norm, random_like, sample_of
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.record.watch import Flow
from gradlint.runtime.replay.flow import real_incoming, real_outgoing
from gradlint.runtime.replay.layout import may_overlap
from gradlint.runtime.replay.replay import Replay, ReplayError, Run

_STEP = 2**-24


def resolutions_of(replay: Replay, flow: Flow) -> dict[int, float] | None:
    """For each input, the resolution at which it agrees. None unless all plainly do."""
    call = replay.call
    tensors = [
        *(o.like for o in call.outputs),
        *(call.inputs[i].snapshot.like for i in replay.points),
    ]
    if (
        flow.is_mixed
        or flow.is_lost
        or any(t.layout != torch.strided or t.is_complex() for t in tensors)
    ):
        return None
    directions = {index: replay.direction(index, seed=0) for index in replay.points}
    try:
        ahead, changes = _straddle(replay, directions)
        incoming = real_incoming(replay, flow)
        gap, size, shares = _project(changes, incoming, real_outgoing(replay, flow), directions)
        proof = _proof(gap, tolerances.DIRECT_FLOAT32 * size, shares)
        if proof is not None and all(map(_is_generic, incoming)):
            return proof
        # The real gradient is too coarse or too special to vouch for the formula by itself.
        if not gap <= rounding_tolerance(call) * size or _is_suspect(call):
            return None
        random = [random_like(change, seed=2 + n) for n, change in enumerate(changes)]
        measured = sum(map(inner, random, changes)) / (2 * _STEP)
        size = math.hypot(*map(norm, changes)) / (2 * _STEP)
        del changes
        shares = _shares(ahead.vjp(random), directions)
        gap = abs(sum(shares.values()) - measured)
    except ReplayError:
        return None
    # A reduction changes so little that the rounding of its value matters.
    reduced = [output.detach() for output in ahead.outputs if output.numel() < 1024]
    rounding = 4 * torch.finfo(torch.float64).eps * math.hypot(*map(norm, reduced)) / _STEP
    return _proof(gap, tolerances.DIRECT_FLOAT64 * size + rounding, shares)


def _straddle(replay: Replay, directions: Mapping[int, Tensor]) -> tuple[Run, list[Tensor]]:
    """A run just past the point, and how its outputs differ from those just before it.

    The replay's points are moved in place: for large weights, new memory costs more than the op.
    """
    displacement = {i: replay.displacement(i, direction) for i, direction in directions.items()}
    for index, point in replay.points.items():
        is_programs_own = replay.call.inputs[index].snapshot.like.dtype is point.dtype
        if is_programs_own:
            point = replay.points[index] = point.clone()
        point.sub_(displacement[index], alpha=_STEP)
    moving = {id(storage_of(point)) for point in replay.points.values()}
    outputs = [output.detach() for output in replay.run().outputs]
    behind = [o.clone() if id(storage_of(o)) in moving or may_overlap(o) else o for o in outputs]
    for index, point in replay.points.items():
        point.add_(displacement[index], alpha=2 * _STEP)
    ahead = replay.run()
    pairs = zip(ahead.outputs, behind, strict=True)
    is_reusable = len(behind) == 1
    return ahead, [torch.sub(a.detach(), b, out=b if is_reusable else None) for a, b in pairs]


def _project(
    changes: Sequence[Tensor],
    incoming: Sequence[Tensor | None],
    gradients: Gradients,
    directions: Mapping[int, Tensor],
) -> tuple[float, float, dict[int, float]]:
    """The gap between claim and measurement, their typical size, and each input's claim."""
    terms = [
        v.to_dense().to(torch.float64, copy=True).mul_(change)
        for change, v in zip(changes, incoming, strict=True)
        if v is not None
    ]
    measured = sum(float(term.sum()) for term in terms) / (2 * _STEP)
    size = math.hypot(*map(norm, terms)) / (2 * _STEP)
    shares = _shares(gradients, directions)
    return abs(sum(shares.values()) - measured), size, shares


def _shares(gradients: Gradients, directions: Mapping[int, Tensor]) -> dict[int, float]:
    return {index: inner(gradients[index], direction) for index, direction in directions.items()}


def _proof(gap: float, tolerance: float, shares: Mapping[int, float]) -> dict[int, float] | None:
    is_visible = all(abs(s) * tolerances.DIRECT_RESOLUTION > tolerance for s in shares.values())
    if not (gap <= tolerance and is_visible):
        return None
    return {index: tolerance / abs(share) for index, share in shares.items()}


def _is_generic(gradient: Tensor | None) -> bool:
    """Of both signs and in most places, so that it probes as much as a random one would."""
    if gradient is None or gradient.layout != torch.strided:
        return False
    sample = sample_of(gradient)
    return min(int((sample > 0).sum()), int((sample < 0).sum())) >= len(sample) / 8


def _is_suspect(call: Call) -> bool:
    """One coarse projection is too little for a call whose saved tensors may have changed."""
    snapshots = [*call.outputs, *(item.snapshot for item in call.inputs if not item.written)]
    return call.site.checkpoint is not None or any(each.later_writes() for each in snapshots)
