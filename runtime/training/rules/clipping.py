"""Clipping limits no update, or limits it far more than it says."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from gradlint.runtime.codes import ineffective_clipping
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import (
    Clip,
    Gradient,
    OptimiserState,
    Pass,
)
from gradlint.runtime.training.norms import Norms
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_LEAST_LOSS_SCALE = 64
_LEAST_MEANT_BOUND = 0.05
"""A bound that is still this large once unscaled was multiplied by the scale on purpose."""


class Clipping(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._misplaced: dict[Line | None, tuple[LoopFault, list[Tensor]]] = {}
        self._scaled: dict[Line | None, LoopFault] = {}
        self._unclipped: set[Gradient] = set()
        self._clipped: set[Gradient] = set()
        self._effective: set[Line | None] = set()
        self._latest: list[Clip] = []
        """The clippings between the last backward pass and the first step after it."""
        self._astray: dict[Line | None, list[LoopFault]] = collections.defaultdict(list)
        self._unconfirmed: list[tuple[Clip, LoopFault]] = []

    def after_clipping(self, clip: Clip) -> None:
        if self.history.passes and not self.history.passes[-1].appliers:
            self._latest.append(clip)
        cure = None
        if clip.is_iterator and not clip.tensors:
            what = "is given an iterator that is already spent, so it clips nothing"
            cure = "pass `model.parameters()` anew each time, or keep a list"
        elif not clip.gradients:
            what = "runs while {names} have no gradients, so it clips nothing"
        elif all(gradient.is_spent for gradient in clip.gradients):
            norm = _total(clip.before)
            what = f"runs after the step has applied the gradients of {{names}} (norm {norm:.3g})"
        else:
            self._effective.add(clip.line)
            return
        rule, step = ineffective_clipping.RULE, self.history.steps + 1
        fault = LoopFault(rule, f"this clipping {what}", clip.line, step, clip.tensors, help=cure)
        self._misplaced.setdefault(clip.line, (fault, clip.tensors))

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        for clip, fault in self._unconfirmed:
            self._astray[clip.line].append(fault)
        self._latest, self._unconfirmed = [], []

    def before_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        """Looks for a clipping whose parameters belong to another optimiser than the next one."""
        # Another optimiser may still apply what was clipped, before the next backward pass.
        self._unconfirmed = [
            (clip, fault)
            for clip, fault in self._unconfirmed
            if not any(each.clip is clip for each in gradients)
        ]
        latest, self._latest = self._latest, []
        if latest and gradients and not any(each.clip for each in gradients):
            fault = LoopFault(
                ineffective_clipping.RULE,
                "this clipping is given none of the parameters of the step that follows it, so "
                "{names} are updated unclipped",
                latest[-1].line,
                state.steps + 1,
                [each.leaf() for each in gradients],
                [(state.stepped_at, "the step")],
                help="clip the parameters of the optimiser that steps next",
            )
            self._unconfirmed.append((latest[-1], fault))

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

    def faults(self) -> Iterator[LoopFault]:
        yield from self._scaled.values()
        never_clipped = self._unclipped - self._clipped
        for line, (fault, tensors) in self._misplaced.items():
            meant = {self.history.find(each) for each in tensors}
            is_missed = not never_clipped.isdisjoint(meant) and line not in self._effective
            if is_missed or (self._unclipped and not tensors):
                yield fault
        yield from (faults[0] for faults in self._astray.values() if len(faults) > 1)


def _total(norms: Norms) -> float:
    return math.hypot(*(each or 0.0 for each in norms.read()))
