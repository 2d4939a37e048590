"""Measures what each update did: a sample of every weight before and after, with its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gradlint.runtime.training.history import Gradient, GradientHistory, OptimiserState, grad_of
from gradlint.runtime.training.samples import Sample, Samples, read_samples


@dataclass(frozen=True)
class Update:
    leaf: Tensor
    """A rule keeps only its id, since the tracer must not keep a discarded model alive."""
    before: Sample
    after: Sample
    gradient: Sample
    """Finite, and not all zero."""
    rate: float | None = None
    """The learning rate of its group, if that is a plain number."""
    maximises: bool = False
    """The weight's optimiser was given `maximize=True`."""
    keeps_gradient: bool = False
    """After an update by hand, the next backward found the gradient still there, unchanged."""

    @property
    def has_moved(self) -> bool:
        return self.before != self.after

    @property
    def cosine(self) -> float:
        """Between the change and the gradient: -1 for plain gradient descent."""
        change = [new - old for old, new in zip(self.before, self.after, strict=True)]
        along = sum(a * b for a, b in zip(change, self.gradient, strict=True))
        return along / (math.hypot(*change) * math.hypot(*self.gradient) or 1.0)


def _is_usable(update: Update) -> bool:
    is_whole = len(update.before) == len(update.after) == len(update.gradient)
    return is_whole and any(update.gradient) and math.isfinite(sum(update.gradient + update.after))


class StepMeter:
    """Measures one step of an optimiser. It is made just before the step."""

    def __init__(self, state: OptimiserState) -> None:
        groups = getattr(state.optimiser(), "param_groups", ())
        held = [(leaf, group) for group in groups for leaf in group["params"] if leaf.is_leaf]
        self._leaves = [leaf for leaf, _ in held]
        self._settings = [(_rate_of(group), bool(group.get("maximize"))) for _, group in held]
        self._samples = [Samples(self._leaves)]
        if not state.has_closure:
            self._sample_gradients()

    def _sample_gradients(self) -> None:
        self._samples.append(Samples([leaf.grad for leaf in self._leaves]))

    def finish(self) -> list[Samples]:
        """Called after the step. Returns what must be read from the device."""
        if len(self._samples) == 1:
            self._sample_gradients()  # A closure has made them inside the step.
        self._samples.append(Samples(self._leaves))
        return self._samples

    def updates(self) -> list[Update]:
        rows = zip(self._leaves, self._settings, *(s.read() for s in self._samples), strict=True)
        updates = (
            Update(leaf, before, after, gradient, *settings)
            for leaf, settings, before, gradient, after in rows
        )
        return list(filter(_is_usable, updates))


def _rate_of(group: dict[str, object]) -> float | None:
    rate = group.get("lr")
    return float(rate) if isinstance(rate, (int, float)) else None


class _Moment(NamedTuple):
    weights: Samples
    gradients: Samples


class HandMeter:
    """Measures how the leaves that no optimiser holds change from one backward to the next."""

    def __init__(self, history: GradientHistory) -> None:
        self._history = history
        self._gradients: list[Gradient] = []
        self._then: _Moment | None = None

    def after_pass(self, reached: Sequence[Gradient]) -> None:
        self._gradients = self._unheld(reached)
        self._then = self._now() if self._gradients else None

    def before_pass(self) -> list[Update]:
        """The leaves that have moved since the last pass."""
        then, self._then = self._then, None
        # An optimiser that was built before the trace is known only once it has stepped.
        if then is None or not self._unheld(self._gradients):
            return []
        now = self._now()
        read_samples([*then, *now])
        rows = zip(self._gradients, *(each.read() for each in (*then, *now)), strict=True)
        updates = (
            Update(leaf, before, after, gradient, keeps_gradient=left == gradient)
            for each, before, gradient, after, left in rows
            if (leaf := each.leaf()) is not None and before != after
        )
        return list(filter(_is_usable, updates))

    def _unheld(self, gradients: Sequence[Gradient]) -> list[Gradient]:
        held = {id(each) for state in self._history.optimisers.values() for each in state.tensors}
        return [each for each in gradients if id(each.leaf()) not in held]

    def _now(self) -> _Moment:
        weights = Samples([each.leaf() for each in self._gradients])
        return _Moment(weights, Samples([*map(grad_of, self._gradients)]))
