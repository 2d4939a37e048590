"""Chooses the dtype to replay in: the widest in which the call still computes the same thing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch

from gradlint.runtime.internals.dtypes import is_narrow
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.replay import Replay, ReplayError, Run
from gradlint.runtime.replay.rounding import rounding_tolerance


class Irreproducible(Exception):
    """No replay behaves like the real call; the message says why."""


def replays_of(call: Call, on_run: Callable[[], float]) -> Iterator[tuple[Replay, bool]]:
    """Usable replays, the most precise first, each with whether it gives the real outputs."""
    is_half = is_narrow(call.coarsest_dtype)
    problem = (
        "called again on the same inputs, it gives another output; pass it the state or generator "
        "that it depends on, or declare `# gradlint: no-replay`"
    )
    for wide in (torch.float64, *[torch.float32] * is_half, None):
        replay = Replay(call, wide, on_run)
        try:
            run = replay.central_run()
            outputs_match = reproduces(call, run)
            if call.callee.is_pure or not call.callee.runs_foreign_code:
                # Random draws, signs of eigenvectors and cancellation differ between dtypes.
                if outputs_match or reproduces(call, Replay(call, None, on_run).run()):
                    yield replay, outputs_match
            elif outputs_match and keeps_precision(replay):
                yield replay, True
        except ReplayError as error:
            problem = error.reason
    if call.coarsest_dtype is torch.float64 and call.callee.runs_foreign_code:
        # A float32 kernel behind a float64 interface.
        replay = Replay(call, None, on_run)
        replay.precision = torch.float32
        if reproduces(call, replay.run()):
            yield replay, True
    raise Irreproducible(problem)


def reproduces(call: Call, run: Run) -> bool:
    tolerance = tolerances.BETWEEN_RUNS * rounding_tolerance(call)
    tiny = torch.finfo(call.coarsest_dtype).tiny
    for replayed, snapshot in zip(run.outputs, call.outputs, strict=True):
        recorded = snapshot.value()
        allowed = tolerance * magnitude(recorded) + tiny * math.sqrt(recorded.numel())
        if distance(replayed, recorded) > allowed:
            return False
        if call.callee.runs_foreign_code and not torch.equal(
            replayed.to_dense().isnan(), recorded.to_dense().isnan()
        ):
            return False
    return True


def keeps_precision(replay: Replay) -> bool:
    """False when a narrower kernel inside rounds the results, whatever dtype they come in."""
    if replay.precision is not torch.float64:
        return replay.wide is None or not _fits(replay, replay.call.coarsest_dtype)
    return not _fits(replay, torch.float32)


def _fits(replay: Replay, dtype: torch.dtype) -> bool:
    directions = {index: replay.direction(index, seed=6) for index in replay.points}
    values = replay.values(replay.moved(directions, 2**-12)).nan_to_num(0, 0, 0)
    return bool(values.any()) and torch.equal(values.to(dtype).to(values.dtype), values)
