"""Clipping that limits no update, or limits it far more than it says."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from gradlint.runtime.codes import ineffective_clipping
from gradlint.runtime.sites import Line
from gradlint.runtime.training.history import (
    Clip,
    Gradient,
    GradientHistory,
    OptimiserState,
    grad_of,
)
from gradlint.runtime.training.norms import Norms
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_NO_BOUND = 1e6
"""A larger bound only measures the norm."""
_LEAST_LOSS_SCALE = 64
_LEAST_MEANT_BOUND = 0.05
"""A bound that is still this large once unscaled was multiplied by the scale on purpose."""


class Clipping(LoopRule):
    def __init__(self, history: GradientHistory) -> None:
        super().__init__(history)
        self._misplaced: dict[Line | None, tuple[LoopFault, list[Tensor]]] = {}
        self._scaled: dict[Line | None, LoopFault] = {}
        self._unclipped: set[Gradient] = set()
        self._clipped: set[Gradient] = set()
        self._effective: set[Line | None] = set()

    def clipping(
        self, tensors: Sequence[Tensor], bound: float, line: Line | None, *, is_iterator: bool
    ) -> Callable[[], None] | None:
        """Told before the clipping. Returns what is to be called after it."""
        gradients = [g for g in map(self.history.find, tensors) if g is not None and g.passes]
        if not bound < _NO_BOUND:
            return None
        before, step = Norms([*map(grad_of, gradients)]), self.history.steps + 1
        if is_iterator and not tensors:
            what = "is given an iterator that is already spent, so it clips nothing"
            cure = "pass `model.parameters()` anew each time, or keep a list"
        elif not gradients:
            what, cure = "runs while {names} have no gradients, so it clips nothing", None
        elif all(gradient.is_spent for gradient in gradients):
            norm = _total(before)
            what = f"runs after the step has applied the gradients of {{names}} (norm {norm:.3g})"
            cure = None
        else:
            self._effective.add(line)
            return functools.partial(self._note, line, bound, gradients, before)
        fault = LoopFault(
            ineffective_clipping.RULE, f"this clipping {what}", line, step, tensors, help=cure
        )
        self._misplaced.setdefault(line, (fault, list(tensors)))
        return None

    @staticmethod
    def _note(line: Line | None, bound: float, gradients: list[Gradient], before: Norms) -> None:
        clip = Clip(line, bound, gradients, before, Norms([*map(grad_of, gradients)]))
        for gradient in gradients:
            gradient.clip = clip

    def after_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        self._clipped.update(each for each in gradients if each.clip)
        self._unclipped.update(each for each in gradients if not each.clip)
        for clip in {each.clip for each in gradients if each.clip}:
            own = [each for each in gradients if each.clip is clip]
            after = dict(zip(clip.gradients, clip.after.read(), strict=True))
            clipped = math.hypot(*(after[each] or 0.0 for each in own))
            applied = math.hypot(*(each.norm_after_step or 0.0 for each in own))
            was_cut = _total(clip.after) < 0.99 * _total(clip.before)
            scale = clipped / applied if applied else 0.0
            if was_cut and scale >= _LEAST_LOSS_SCALE and clip.bound / scale < _LEAST_MEANT_BOUND:
                fault = LoopFault(
                    ineffective_clipping.RULE,
                    f"this clipping runs while the gradients of {{names}} are still scaled by "
                    f"{scale:.5g}, so its bound is {clip.bound / scale:.3g} and not {clip.bound:g}",
                    clip.line,
                    state.steps,
                    [each.leaf() for each in own],
                    [(state.stepped_at, "unscaled and applied here")],
                    {"scale": scale, "bound": clip.bound},
                    help="unscale first, as with `scaler.unscale_(optimizer)`",
                )
                self._scaled.setdefault(clip.line, fault)

    def faults(self, *, may_go_on: bool) -> Iterator[LoopFault]:
        yield from self._scaled.values()
        never_clipped = self._unclipped - self._clipped
        for line, (fault, tensors) in self._misplaced.items():
            meant = {self.history.find(each) for each in tensors}
            is_missed = not never_clipped.isdisjoint(meant) and line not in self._effective
            if is_missed or (self._unclipped and not tensors):
                yield fault


def _total(norms: Norms) -> float:
    return math.hypot(*(each or 0.0 for each in norms.read()))
