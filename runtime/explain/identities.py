"""Forwards that return their inputs as they are, so that backward can alter the gradient."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradlint.runtime.numerics.vectors import (
    as_real,
    random_vector,
)
from gradlint.runtime.replay.replay import Replay


def sources_of(replay: Replay) -> list[int] | None:
    """The input that each output is, also when all the inputs move: a gain may just be 1."""
    moved = replay.moved({i: replay.direction(i, seed=7) for i in replay.points}, 0.25)
    arguments = [i for i, item in enumerate(replay.call.inputs) if item.is_argument]
    given = {i: as_real(moved[i] if i in moved else replay.value_of(i)) for i in arguments}
    slack = 2 * torch.finfo(replay.call.coarsest_dtype).eps
    sources = []
    for output in map(as_real, replay.run(moved).outputs):
        alike = (i for i, value in given.items() if value.shape == output.shape)
        source = next((i for i in alike if torch.allclose(output, given[i], slack, 0, True)), None)
        if source is None:
            return None
        sources.append(source)
    return sources


def is_misrouted(replay: Replay, sources: Sequence[int], index: int) -> bool:
    """Whether the input is sent another output's gradient, or its own in another order.

    So it is if backward gives the same for an incoming gradient and its negative, and has no
    other input to take one from. An input that is not passed on may be sent any gradient: that is
    how one value stands in for another.
    """
    if index not in sources:
        return False
    centre = replay.centre()
    cotangents = random_vector(len(centre), centre.device, seed=15)
    gradient = replay.vjp(cotangents.clone())[index]
    if gradient is None:
        return False
    negated = replay.vjp(-cotangents)[index]
    is_even = negated is not None and bool(gradient.any()) and torch.equal(gradient, negated)
    if is_even and len(centre) > 1 and len(replay.call.inputs) == 1:
        return True
    claim, slack = as_real(gradient), 2 * torch.finfo(replay.precision).eps
    pieces = [
        (source, piece)
        for source, piece in zip(sources, cotangents.split(replay.output_sizes()), strict=True)
        if len(piece) == len(claim)
    ]
    if any(source == index and torch.allclose(claim, piece, slack, 0) for source, piece in pieces):
        return False
    ordered = claim.sort().values
    return any(torch.allclose(ordered, piece.sort().values, slack, 0) for _, piece in pieces)
