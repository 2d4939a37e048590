"""The cheapest proof: the gradient that really flowed, held directly against two evaluations.

It can only say yes. A kink, a stale value or a wrong formula all show as a gap, and telling them
apart is left to the full check. It is a `Task`, so that many calls share each read of the device.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from gradlint.results.evidence import FORMULA, Answer
from gradlint.runtime.evidence import REAL_STEP, Evidence, Verdict
from gradlint.runtime.internals.dtypes import is_narrow
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.differentiable import Gradients
from gradlint.runtime.numerics.readings import Task, packed
from gradlint.runtime.numerics.vectors import (
    Scale,
    projection,
    random_like,
    sample_of,
    scale_from,
    square_sum,
    sums_of_products,
    survey,
)
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.replay.flow import incoming_of, real_outgoing
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.layout import may_overlap
from gradlint.runtime.replay.relocation import require_room_to_replay
from gradlint.runtime.replay.replay import Replay, ReplayError, Run
from gradlint.runtime.replay.rounding import rounding_tolerance
from gradlint.runtime.replay.splitting import split_of

Guard = Callable[[], contextlib.AbstractContextManager[Callable[[], float]]]
"""Is entered for each replay, and gives its `on_run`."""
_Measured = TypeVar("_Measured")
_STEP = 2**-24
_LARGE_CALL = 1 << 17
_REDUCED = 1024


def applies(call: Call, flow: ObservedGradients) -> bool:
    if call.callee.kind is not Kind.BUILTIN or flow.is_mixed or flow.is_lost:
        return False
    snapshots = [*call.outputs, *(item.snapshot for item in call.inputs if item.differentiable)]
    is_plain = all(s.like.layout == torch.strided and not s.like.is_complex() for s in snapshots)
    return is_plain and len(snapshots) > len(call.outputs)


def is_routine(call: Call, *, has_previous_verdict: bool) -> bool:
    """Small calls get a closer look once for each line and shape: it costs them little."""
    return has_previous_verdict or (len(call.outputs) == 1 and call.size >= _LARGE_CALL)


def prove(
    call: Call, flow: ObservedGradients, guard: Guard, needs_random: dict[Hashable, bool | None]
) -> Task[Verdict | None]:
    """`needs_random` remembers the signatures whose real gradient proved too little, which saves
    the next such call a second try. It holds None while the first is under way."""
    indices = call.differentiable
    surveyed = yield [*surveys(call), *map(_signs_of, incoming_of(call, flow))]
    scales = dict(zip(indices, map(scale_from, surveyed), strict=False))
    is_generic = all(map(_is_generic, surveyed[len(indices) :]))
    if is_generic and needs_random.get(call.signature, False) is None:
        yield []
    expected = needs_random.setdefault(call.signature, None) if is_generic else True
    if expected is None:
        expected = is_narrow(call.coarsest_dtype)
    if not expected and _is_cheaper_in_float32(call):
        if (asked := _measure_all(call, flow, guard, scales, False, torch.float32)) is None:
            return None
        gap, size, shares = _compare((yield asked)[0], indices)
        if (proof := _proof(call, gap, tolerances.DIRECT_FLOAT32 * size, shares)) is not None:
            needs_random[call.signature] = False
            return proof
    for with_random in (True,) if expected else (False, True):
        if (asked := _measure_all(call, flow, guard, scales, with_random)) is None:
            return None
        real, *random = yield asked
        gap, size, shares = _compare(real, indices)
        if is_generic:
            proof = _proof(call, gap, tolerances.DIRECT_FLOAT32 * size, shares)
            needs_random[call.signature] = proof is None
            if proof is not None:
                return proof
        # The real gradient is too coarse or too special to vouch for the formula by itself.
        if not gap <= rounding_tolerance(call) * size + _dust(call, scales) or _is_suspect(call):
            return None
    gap, size, shares = _compare(random[0], indices)
    # A reduction changes so little that the rounding of its value matters.
    rounding = 4 * torch.finfo(torch.float64).eps * math.sqrt(sum(random[1])) / _STEP
    return _proof(call, gap, tolerances.DIRECT_FLOAT64 * size + rounding, shares)


def _is_cheaper_in_float32(call: Call) -> bool:
    """The CPU has no fast float64 convolution. A convolution is bilinear, so a central difference
    is exact over a step of any length, and over a long one float32 rounds no more than backward."""
    is_plain = call.coarsest_dtype is torch.float32 and call.outputs[0].like.is_cpu
    return is_plain and call.callee.short_name.startswith("conv")


def surveys(call: Call) -> list[Tensor]:
    return [survey(call.inputs[index].snapshot.value_anywhere()) for index in call.differentiable]


def measured(
    call: Call,
    guard: Guard,
    measure: Callable[..., _Measured],
    *args: object,
    dtype: torch.dtype = torch.float64,
) -> _Measured | None:
    """What `measure` makes of a replay and `args`. None if the replay raises."""
    with guard() as on_run, leaving_no_trace(call), contextlib.suppress(ReplayError):
        require_room_to_replay(call)
        return measure(Replay(call, dtype, on_run), *args)
    return None


def verdict_of(call: Call, resolutions: Mapping[int, float]) -> Verdict:
    """That formula and real step both held."""
    right = [Evidence(Answer.HELD, i, each, check=FORMULA) for i, each in resolutions.items()]
    return Verdict([*right, Evidence(Answer.HELD, None, rounding_tolerance(call), check=REAL_STEP)])


def _measure_all(
    call: Call,
    flow: ObservedGradients,
    guard: Guard,
    scales: Mapping[int, Scale],
    with_random: bool,
    dtype: torch.dtype = torch.float64,
) -> list[Tensor] | None:
    """All that is measured is a sum over elements, so a large call can be taken in pieces."""
    if (split := split_of(call, flow)) is None:
        return measured(call, guard, _measure, flow, scales, with_random, {}, dtype=dtype)
    parts = []
    for number, (piece, share) in enumerate(split.pieces(flow)):
        # An input that the pieces share must move the same way in all of them.
        seeds = {index: number for index, axis in split.axes.items() if axis is not None}
        part = measured(piece, guard, _measure, share, scales, with_random, seeds, dtype=dtype)
        if part is None:
            return None
        parts.append(part)
    totals = [torch.stack(each).sum(0) for each in zip(*(p[:2] for p in parts), strict=True)]
    is_reduced = with_random and call.outputs[0].like.numel() < _REDUCED
    return [*totals, torch.cat([part[2] for part in parts]) if is_reduced else packed([])]


def _measure(
    replay: Replay,
    flow: ObservedGradients,
    scales: Mapping[int, Scale],
    with_random: bool,
    seeds: Mapping[int, int],
) -> list[Tensor]:
    """What `_compare` takes, for the real incoming gradient; and if asked, for a random one, with
    the square sums of the small outputs."""
    directions = {i: replay.direction(i, seeds.get(i, 0), scale=scales[i]) for i in scales}

    def shares(gradients: Gradients) -> list[Tensor]:
        return [
            projection(gradients[index], direction, masked=scales[index].may_have_masks)
            for index, direction in directions.items()
        ]

    ahead, changes = _straddle(replay, directions)
    random, sums = [], []
    if with_random:
        first = 2 + max(seeds.values(), default=0)
        random = [random_like(change, seed=first + n) for n, change in enumerate(changes)]
        sums = [*map(projection, random, changes), *map(square_sum, changes)]
    else:
        del ahead
    terms = [
        sums_of_products(gradient, change)
        for change, gradient in zip(changes, incoming_of(replay.call, flow), strict=True)
        if gradient is not None
    ]
    real = [*(total for total, _ in terms), *(squares for _, squares in terms)]
    del changes
    found = [packed([*shares(real_outgoing(replay, flow)), *real])]
    if with_random:
        reduced = [o.detach().double() for o in ahead.outputs if o.numel() < _REDUCED]
        found += [packed([*shares(ahead.vjp(random)), *sums]), packed([*map(square_sum, reduced)])]
    return found


def _compare(
    values: Sequence[float], indices: Sequence[int]
) -> tuple[float, float, dict[int, float]]:
    """The gap between claim and measurement, their typical size, and each input's claim.

    `values` has the claims, then the sum of each output's terms, then those of their squares.
    """
    shares, rest = dict(zip(indices, values, strict=False)), values[len(indices) :]
    change, size = sum(rest[: len(rest) // 2]), math.sqrt(sum(rest[len(rest) // 2 :]))
    return abs(sum(shares.values()) - change / (2 * _STEP)), size / (2 * _STEP), shares


def _straddle(replay: Replay, directions: Mapping[int, Tensor]) -> tuple[Run, list[Tensor]]:
    """A run just past the point, and how its outputs differ from those just before it.

    The replay's points are moved in place: for large weights, new memory costs more than the op.
    """
    step = _STEP if replay.precision is torch.float64 else 1.0
    displacement = {
        i: replay.displacement(i, u).to(replay.points[i].dtype) for i, u in directions.items()
    }
    for index, point in replay.points.items():
        is_programs_own = replay.call.inputs[index].snapshot.like.dtype is point.dtype
        if is_programs_own:
            point = replay.points[index] = point.clone()
        point.sub_(displacement[index], alpha=step)
    moving = {id(storage_of(point)) for point in replay.points.values()}
    outputs = [output.detach() for output in replay.run().outputs]
    behind = [o.clone() if id(storage_of(o)) in moving or may_overlap(o) else o for o in outputs]
    for index, point in replay.points.items():
        point.add_(displacement[index], alpha=2 * step)
    ahead = replay.run()
    pairs = zip(ahead.outputs, behind, strict=True)
    is_reusable = len(behind) == 1
    changes = [torch.sub(a.detach(), b, out=b if is_reusable else None) for a, b in pairs]
    changes = [change.double() for change in changes]
    return ahead, changes if step == _STEP else [change.mul_(_STEP / step) for change in changes]


def _proof(call: Call, gap: float, tolerance: float, shares: Mapping[int, float]) -> Verdict | None:
    is_visible = all(abs(s) * tolerances.DIRECT_RESOLUTION > tolerance for s in shares.values())
    if not (gap <= tolerance and is_visible):
        return None
    return verdict_of(call, {index: tolerance / abs(share) for index, share in shares.items()})


def _dust(call: Call, scales: Mapping[int, Scale]) -> float:
    """A vanished gradient is subnormal, and has no digits left. The full check allows each element
    the least normal number; this is what one such element adds to a projection."""
    return torch.finfo(call.coarsest_dtype).tiny * min(s.typical for s in scales.values()) / 2


def _signs_of(gradient: Tensor | None) -> Tensor:
    if gradient is None or gradient.layout != torch.strided:
        return packed([])
    return sample_of(gradient).sign_()


def _is_generic(signs: list[float]) -> bool:
    """Whether a gradient has enough of both signs to probe as much as a random one would."""
    return min(signs.count(1.0), signs.count(-1.0)) >= max(len(signs) / 8, 1)


def _is_suspect(call: Call) -> bool:
    """One coarse projection is too little for a call whose saved tensors may have changed."""
    snapshots = [*call.outputs, *(item.snapshot for item in call.inputs if not item.written)]
    return call.site.checkpoint is not None or any(each.later_writes() for each in snapshots)
