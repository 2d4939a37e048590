"""What it means when backward and the differences are both zero."""

from __future__ import annotations

import contextlib

from gradlint.runtime.evidence import Evidence, held, undecided
from gradlint.runtime.numerics.differentiable import Differentiable
from gradlint.runtime.replay.replay import Replay, ReplayError

_RESIDUE = 1e-10
"""A change below this share of the inputs' size is what a solver leaves of a constant."""


def evidence_of(replay: Replay) -> Evidence:
    """Zero against zero proves something only if a perturbation can reach the output."""
    if replay.call.callee.runs_foreign_code and not _responds_at_all(replay):
        return undecided(
            "no change to its inputs reaches its output; trace it on values that it responds to"
        )
    return held()


def _responds_at_all(function: Differentiable) -> bool:
    """Whether any change to the inputs reaches the outputs, which `0 = 0` needs to mean much."""
    directions = {index: function.direction(index, seed=9, floor=1.0) for index in function.points}
    sizes = [
        point.abs().nan_to_num(0, 0, 0).max() for point in function.points.values() if point.numel()
    ]
    least = _RESIDUE * min(1.0, *map(float, sizes))
    with contextlib.suppress(ReplayError):
        for length in (1.0, -1.0, 100.0, -100.0):
            change = function.values(function.moved(directions, length)) - function.centre()
            if (change.abs() > least).any():
                return True
    return False
