"""An optimiser steps with a gradient, and its weights do not change."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from gradlint.runtime.codes import stalled_update
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import OptimiserState
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.updates import Update
from gradlint.runtime.training.wording import LoopFault

_LEAST_STEPS = 3
_NEARLY_ALL = 0.9
_MOST_WEIGHTS = 0.5


@dataclass
class _Elements:
    """Positions in the sample of one 16-bit weight."""

    pushed: collections.Counter[int] = field(default_factory=collections.Counter)
    """With the number of steps in which each had a gradient."""
    moved: set[int] = field(default_factory=set)

    @property
    def stuck_share(self) -> float:
        tried = {position for position, steps in self.pushed.items() if steps >= _LEAST_STEPS}
        return len(tried - self.moved) / len(tried) if tried else 0.0

    @property
    def is_in_doubt(self) -> bool:
        """Most have not moved, but their gradients began late, as behind a layer of zeros."""
        is_stuck = len(self.moved) < _MOST_WEIGHTS * len(self.pushed)
        return is_stuck and max(self.pushed.values()) < _LEAST_STEPS


@dataclass
class _Steps:
    """What one optimiser's steps did, counting those that had a gradient."""

    count: int = 0
    still: int = 0
    """How many of the latest changed nothing."""
    rateless: int = 0
    """How many of the latest had a rate of zero."""
    rate: float | None = None
    is_warming_up: bool = False
    narrow: dict[int, _Elements] = field(default_factory=lambda: collections.defaultdict(_Elements))


class Stalled(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._steps: dict[OptimiserState, _Steps] = collections.defaultdict(_Steps)

    def after_update(self, state: OptimiserState | None, updates: Sequence[Update]) -> None:
        if state is None:
            return
        steps, rates = self._steps[state], [each.rate for each in updates if each.rate is not None]
        rate = max(rates) if len(rates) == len(updates) else None
        is_still = not any(each.has_moved for each in updates)
        steps.count += 1
        steps.still = steps.still + 1 if is_still else 0
        steps.rateless = steps.rateless + 1 if is_still and rate == 0 else 0
        steps.is_warming_up = rate is not None and steps.rate is not None and rate > steps.rate
        steps.rate = rate
        for update in updates:
            if update.leaf.itemsize == 2 and update.rate != 0:
                elements = steps.narrow[id(update.leaf)]
                elements.pushed.update(i for i, value in enumerate(update.gradient) if value)
                pairs = enumerate(zip(update.before, update.after, strict=True))
                elements.moved |= {i for i, (old, new) in pairs if old != new}

    @property
    def wants_more_steps(self) -> bool:
        return any(
            0 < steps.rateless < _LEAST_STEPS
            or (
                steps.count < 2 * _LEAST_STEPS and any(e.is_in_doubt for e in steps.narrow.values())
            )
            for steps in self._steps.values()
        )

    def faults(self) -> Iterator[LoopFault]:
        for state, steps in self._steps.items():
            # A schedule may well end at zero, but not for most of the run.
            if steps.rateless >= max(_LEAST_STEPS, steps.count / 2):
                cause = f"the learning rate is zero in the last {steps.rateless} steps"
                fault = self._fault(state, f"{{names}} do not change: {cause}", state.tensors)
                fault.is_note = steps.rateless == steps.count and self._another_trains(state)
                yield fault
            elif stuck := self._rounded_away(state, steps):
                yield stuck
            elif steps.still == steps.count >= _LEAST_STEPS:
                cause = "" if steps.rate is None else f" at a learning rate of {steps.rate:g}"
                message = (
                    f"{steps.count} steps{cause} have not changed {{names}}, which have gradients"
                )
                fault = self._fault(state, message, state.tensors)
                fault.help = "raise the rate, and let the step write to the parameters in place"
                yield fault

    def _another_trains(self, state: OptimiserState) -> bool:
        """Then a rate of zero is one way to freeze a part of the model."""
        return any(each.still < each.count for by, each in self._steps.items() if by is not state)

    def _rounded_away(self, state: OptimiserState, steps: _Steps) -> LoopFault | None:
        narrow = (
            [each for each in state.tensors if id(each) in steps.narrow] if steps.narrow else []
        )
        shares = [steps.narrow[id(each)].stuck_share for each in narrow]
        stuck = [each for each, share in zip(narrow, shares, strict=True) if share >= _NEARLY_ALL]
        lost = sum(share * each.numel() for each, share in zip(narrow, shares, strict=True))
        share = lost and lost / sum(each.numel() for each in state.tensors if each.requires_grad)
        if not stuck and share < _MOST_WEIGHTS:
            return None
        dtype = str(narrow[0].dtype).removeprefix("torch.")
        message = (
            f"the updates of {{names}} round away in {dtype}: about {share:.0%} of the optimiser's "
            f"weights have not changed in {steps.count} steps"
        )
        fault = self._fault(state, message, stuck or narrow)
        fault.help = "keep the weights in float32 and use autocast, or keep float32 master copies"
        fault.evidence = {"stuck_share": share}
        # Other optimisers may carry the remainder over, or round at random.
        is_plain = type(state.optimiser()).__module__.startswith("torch.optim.")
        fault.is_note = share < _MOST_WEIGHTS or not is_plain
        fault.is_open = steps.is_warming_up
        return fault

    @staticmethod
    def _fault(state: OptimiserState, message: str, leaves: Sequence[Tensor]) -> LoopFault:
        related = [(state.built_at, "the optimiser is built here")]
        rule = stalled_update.RULE
        return LoopFault(
            rule, message, state.stepped_at, state.steps, leaves, related, is_open=True
        )
