"""The weights show that one gradient has moved them twice, in ways that `.grad` alone does not.

A second optimiser or an update by hand applies it too; a master copy keeps it; or an update by hand
never clears it.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.codes import gradient_applied_twice
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import OptimiserState
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.samples import Sample
from gradlint.runtime.training.updates import Update
from gradlint.runtime.training.wording import LoopFault

_LEAST_TIMES = 2
_ALIGNED = 0.5
_PARALLEL = 0.999
_LEAST_ELEMENTS = 8


class _Applied(NamedTuple):
    by: OptimiserState
    passes: int
    """How many had run."""
    after: Sample
    gradient: Sample
    identity: tuple[int, int] | None
    """The id of the `.grad` tensor, with its version."""


class RepeatedUpdate(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._latest: dict[int, _Applied] = {}
        self._found: dict[tuple[str, Line | None], LoopFault] = {}
        self._times: collections.Counter[tuple[str, Line | None]] = collections.Counter()
        self._used_at: Line | None = None
        """The line that computed with the gradients of the pass before the latest."""

    def before_pass(self) -> None:
        self._used_at = self.history.used_at

    def after_update(self, state: OptimiserState | None, updates: Sequence[Update]) -> None:
        moved = [each for each in updates if each.has_moved]
        if state is None:
            self._of_hand_update(moved)
            return
        self._of_hand_update_between_steps(state, moved)
        passes, again, stale = self.loop.results.steps, [], []
        for update in moved:
            last, identity = self._latest.get(id(update.leaf)), _identity_of(update.leaf.grad)
            if last is None or last.gradient != update.gradient:
                continue
            # A wrapper's step holds its inner optimiser's, and so starts from the same weights.
            if last.by is not state and last.passes == passes and last.after == update.before:
                again.append(update.leaf)
            elif (
                last.by is state
                and last.identity == identity
                and not self.history.find(update.leaf)
            ):
                stale.append(update.leaf)
        if again:
            first = self._latest[id(again[0])].by
            self._note(
                "two optimisers hold {names}, and both apply the same gradient",
                "give each parameter to one optimiser",
                state.stepped_at,
                again,
                (first.stepped_at, "the first applies it here"),
            )
        if stale:
            self._note(
                "this step applies to {names} the gradient that the step before has applied: "
                "nothing replaced or cleared it in between",
                "set the `.grad` of a copy to None when its original has no gradient",
                state.stepped_at,
                stale,
            )
        counts = collections.Counter(id(each.leaf) for each in moved)
        if doubled := {id(e.leaf): e.leaf for e in moved if counts[id(e.leaf)] > 1}:
            self._note(
                "this optimiser lists {names} twice, and so applies each gradient twice",
                "list each parameter once; `model.parameters()` does so for shared ones",
                state.built_at or state.stepped_at,
                [*doubled.values()],
            )
        for each in moved:
            applied = _Applied(
                state, passes, each.after, each.gradient, _identity_of(each.leaf.grad)
            )
            self._latest[id(each.leaf)] = applied

    def _of_hand_update_between_steps(self, state: OptimiserState, moved: Sequence[Update]) -> None:
        """Since the last step, the weights have gone further down that step's very gradient."""
        telling = [each for each in moved if len(each.before) >= _LEAST_ELEMENTS]
        again = [
            each.leaf
            for each in (telling if self._used_at else ())
            if (last := self._latest.get(id(each.leaf))) and len(last.after) == len(each.before)
            if last.by is state and last.passes == self.loop.results.steps - 1
            if Update(each.leaf, last.after, each.before, last.gradient).cosine < -_PARALLEL
        ]
        if 2 * len(again) > len(telling):
            self._note(
                "this applies to {names} by hand the gradient that their optimiser also applies",
                "remove the update by hand, or take the parameters out of the optimiser",
                self._used_at,
                again,
                (state.stepped_at, "the optimiser's step"),
            )

    def _of_hand_update(self, moved: Sequence[Update]) -> None:
        kept = [each.leaf for each in moved if each.keeps_gradient and abs(each.cosine) > _ALIGNED]
        if kept and 2 * len(kept) > len(moved):
            self._note(
                "{names} are updated by hand, and this backward then adds to the gradient that "
                "the update has already applied",
                "set `.grad` to None after each update",
                self.loop.recorder.sites.current().line,
                kept,
            )

    def _note(
        self,
        message: str,
        cure: str,
        line: Line | None,
        leaves: Sequence[Tensor],
        *related: tuple[Line | None, str],
    ) -> None:
        rule, step = gradient_applied_twice.RULE, self.loop.results.steps
        fault = LoopFault(rule, message, line, step, leaves, related, help=cure)
        self._found.setdefault((message, line), fault)
        self._times[message, line] += 1

    def faults(self) -> Iterator[LoopFault]:
        return (fault for key, fault in self._found.items() if self._times[key] >= _LEAST_TIMES)


def _identity_of(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), internals.version_of(gradient))
