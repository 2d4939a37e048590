"""Puts a DTensor op's pieces together, and checks it as the plain op that it stands for."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradlint.runtime.evidence import Verdict, held, undecided
from gradlint.runtime.internals import Sharding
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude
from gradlint.runtime.ranks.collectives import REDUCTIONS
from gradlint.runtime.ranks.lockstep import Lockstep
from gradlint.runtime.ranks.post import Abandoned
from gradlint.runtime.ranks.team import Parcel, Ranks
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import Snapshot
from gradlint.runtime.record.shards import Piece
from gradlint.runtime.replay.layout import laid_out
from gradlint.runtime.replay.rounding import rounding_tolerance

_LARGEST = 1 << 27
_TOO_LARGE = "its tensors are too large to gather on one rank; trace a smaller model or batch"
_UNLIKE = "its ranks hold different tensors for it; run the same ops on every rank"
_NOT_COPIES = (
    "a tensor or gradient that is placed as `Replicate` differs between ranks; "
    "give them the same values, or pass `grad_placements=[Partial()]` to `to_local`"
)
_CHANGED = "it changes the whole tensor or its gradient; check the placements that it is given"


class _NotCopies(Exception):
    pass


def ranks_of_meshes(call: Call) -> Ranks | None:
    snapshots = [*call.outputs, *(item.snapshot for item in call.inputs)]
    ranks = {rank for each in snapshots if isinstance(each, Piece) for rank in each.sharding.ranks}
    return tuple(sorted(ranks)) or None


def verify_gathered(
    lockstep: Lockstep,
    call: Call,
    flow: ObservedGradients,
    verify: Callable[[Call, ObservedGradients], Verdict],
) -> Verdict:
    """Every rank of the team must call it. Each then holds, and checks, the whole call."""
    if call.callee.places_tensor:
        call, flow = _with_implied_shardings(call, flow)
    incoming = [flow.incoming[index] for index in sorted(flow.incoming)]
    sent = [p for of in (flow.internal, flow.outgoing) for index in sorted(of) for p in of[index]]
    snapshots = [*(item.snapshot for item in call.inputs), *call.outputs, *incoming, *sent]
    try:
        gathered = _gather(lockstep, [s for s in snapshots if isinstance(s, Piece)], call)
    except _NotCopies:
        return Verdict.of(undecided(_NOT_COPIES))
    call, flow = _replaced(call, flow, lambda snapshot: gathered.get(snapshot, snapshot))
    return _of_placing(call, flow) if call.callee.places_tensor else verify(call, flow)


def _replaced(
    call: Call, flow: ObservedGradients, replace: Callable[[Snapshot], Snapshot]
) -> tuple[Call, ObservedGradients]:
    inputs = [dataclasses.replace(item, snapshot=replace(item.snapshot)) for item in call.inputs]
    outputs = [*map(replace, call.outputs)]
    return (
        dataclasses.replace(call, inputs=inputs, outputs=outputs, skip_reason=None),
        dataclasses.replace(
            flow,
            incoming={index: replace(each) for index, each in flow.incoming.items()},
            internal={index: [*map(replace, parts)] for index, parts in flow.internal.items()},
            outgoing={index: [*map(replace, parts)] for index, parts in flow.outgoing.items()},
        ),
    )


def _with_implied_shardings(call: Call, flow: ObservedGradients) -> tuple[Call, ObservedGradients]:
    """The plain side of `from_local` and of `to_local` is a piece too."""
    given, made = call.inputs[0].snapshot, call.outputs[0]
    implied: dict[Snapshot, Sharding] = {}
    if isinstance(made, Piece) and not isinstance(given, Piece):
        implied[given] = made.sharding
        # Each term of a sum gets the whole gradient.
        copied = tuple(None if isinstance(p, str) else p for p in made.sharding.placements)
        implied |= dict.fromkeys(
            flow.outgoing.get(0, ()), made.sharding._replace(placements=copied)
        )
    elif isinstance(given, Piece) and not isinstance(made, Piece):
        implied[made] = given.sharding
        for sent in flow.outgoing.get(0, ()):
            if isinstance(sent, Piece):
                implied |= dict.fromkeys(flow.incoming.values(), sent.sharding)
    return _replaced(call, flow, lambda s: Piece(s, implied[s]) if s in implied else s)


def _of_placing(call: Call, flow: ObservedGradients) -> Verdict:
    """On whole tensors it is the identity, in both directions."""
    pairs = [(call.inputs[0].snapshot, call.outputs[0])]
    pairs += zip(flow.incoming.values(), flow.outgoing.get(0, ()), strict=False)
    tolerance = rounding_tolerance(call)
    if all(_is_close(first.value(), second.value(), tolerance) for first, second in pairs):
        return Verdict.of(held(0, tolerance))
    return Verdict.of(undecided(_CHANGED))


def _is_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    allowed = tolerances.BETWEEN_RUNS * tolerance * magnitude(first)
    return first.shape == second.shape and distance(first, second) <= allowed


def _gather(lockstep: Lockstep, pieces: Sequence[Piece], call: Call) -> dict[Snapshot, Snapshot]:
    team, shardings = lockstep.team, [piece.sharding for piece in pieces]
    if any(theirs != shardings for theirs in team.gather(shardings)):
        raise Abandoned(_UNLIKE)
    if sum(math.prod(each.shape) for each in shardings) > _LARGEST:
        raise Abandoned(_TOO_LARGE)
    parcels = lockstep.each(lambda: [Parcel(piece.value()) for piece in pieces])
    by_rank = dict(zip(team.ranks, team.gather(parcels), strict=True))
    gathered: dict[Snapshot, Snapshot] = {}
    for number, piece in enumerate(pieces):
        sharding, device = piece.sharding, piece.like.device
        parts = [by_rank[rank][number].opened() for rank in sharding.ranks]
        for size, placement in reversed([*zip(sharding.mesh, sharding.placements, strict=True)]):
            rows = (parts[start : start + size] for start in range(0, len(parts), size))
            parts = [_joined(row, placement, rounding_tolerance(call)) for row in rows]
        if parts[0].shape != sharding.shape:
            raise Abandoned(_UNLIKE)
        like = torch.empty_strided(sharding.shape, sharding.strides, device="meta")
        gathered[piece] = Snapshot(laid_out(parts[0].to(device), like), None)
    return gathered


def _joined(parts: list[Tensor], placement: int | str | None, tolerance: float) -> Tensor:
    """Along one axis of the mesh."""
    if isinstance(placement, int):
        return torch.cat([part for part in parts if part.numel()] or parts, placement)
    if any(part.shape != parts[0].shape for part in parts):
        raise _NotCopies
    if placement is not None:
        total = functools.reduce(REDUCTIONS[placement], parts)
        return total / len(parts) if placement == "avg" else total
    if not all(_is_close(parts[0], part, tolerance) for part in parts[1:]):
        raise _NotCopies
    return parts[0]
