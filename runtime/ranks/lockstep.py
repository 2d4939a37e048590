"""Replays one call on all its ranks at once. Every decision rests on values that all ranks have."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradlint.core import ops
from gradlint.runtime import internals
from gradlint.runtime.numerics.differentiable import Gradients, Points
from gradlint.runtime.ranks.collectives import Collectives
from gradlint.runtime.ranks.post import Echo, Post
from gradlint.runtime.ranks.team import Ranks, Team
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import same_values
from gradlint.runtime.replay.isolation import collectives_done_by, leaving_no_trace
from gradlint.runtime.replay.replay import UNRUNNABLE, Replay, Run
from gradlint.runtime.replay.sandbox import INTEGER_CAST

_Result = TypeVar("_Result")


def ranks_reached(call: Call, on_run: Callable[[], float]) -> Ranks | None:
    """Whom the call communicates with, as one run on this rank alone shows."""
    collectives = Collectives(Echo())
    with contextlib.suppress(*UNRUNNABLE), leaving_no_trace(call), collectives_done_by(collectives):
        run = Replay(call, None, on_run).run()
        run.vjp([torch.ones_like(output) for output in run.outputs])
    if not collectives.groups:
        return None
    ranks = set().union(*collectives.groups)
    # Rows and columns of a mesh tie together more ranks than any one of them sees.
    is_one_group = any(len(group) == len(ranks) for group in collectives.groups)
    return tuple(sorted(ranks) if is_one_group else range(dist.get_world_size()))


class Lockstep:
    def __init__(self, team: Team, on_run: Callable[[], float]) -> None:
        self.team, self.on_run = team, on_run
        self.has_rounded = False
        """Whether this rank has quantised a value, which hides the slope."""
        self.backward_communicates = self.writes_incoming = False
        self._has_communicated = False

    def each(self, work: Callable[[], _Result]) -> _Result:
        """Do this rank's part. If any rank fails at its own, all raise `Abandoned`."""
        post = Post(self.team)
        collectives = Collectives(post)

        def connected() -> _Result:
            with collectives_done_by(collectives):
                result = work()
            with internals.unobserved():
                collectives.finish()
            return result

        result = post.run(connected)
        self.has_rounded |= collectives.has_quantised
        self._has_communicated = bool(collectives.groups)
        return result

    def forward(self, replay: Replay, moved: Points | None = None) -> Run:
        run = self.each(lambda: replay.run(moved))
        self._note_rounding(run)
        return run

    def backward(self, replay: Replay, cotangents: Sequence[Tensor | None]) -> Gradients:
        run = self.forward(replay)

        def pull_back() -> Gradients:
            copies = [
                v if v is None else v.to(y.dtype, copy=True, memory_format=torch.contiguous_format)
                for v, y in zip(cotangents, run.outputs, strict=True)
            ]
            gradients = run.vjp(copies)
            self.writes_incoming |= any(
                not same_values(used, v.to(used.dtype))
                for used, v in zip(copies, cotangents, strict=True)
                if used is not None and v is not None
            )
            return gradients

        gradients = self.each(pull_back)
        self.backward_communicates |= self._has_communicated
        self._note_rounding(run)
        return replay.pulled_back(gradients, replay.points)

    def _note_rounding(self, run: Run) -> None:
        self.has_rounded |= any(run.operations[name] for name in (*ops.STEPS, INTEGER_CAST))

    def all(self, holds: bool) -> bool:
        return all(self.team.gather(holds))

    def any(self, holds: bool) -> bool:
        return any(self.team.gather(holds))

    def total(self, values: Sequence[float]) -> list[float]:
        return [sum(column) for column in zip(*self.team.gather(list(values)), strict=True)]
