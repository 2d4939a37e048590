"""The size of one layer's gradient over the steps, in bounded room that loses no extreme."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_SPANS = 32


class SizeMark(enum.IntFlag):
    """A size that has no place on a logarithmic scale."""

    ZERO = enum.auto()
    NOT_FINITE = enum.auto()
    OVERFLOW = enum.auto()
    """Not finite under a loss scaler, which provokes that and then skips the update."""


class StepSpan(NamedTuple):
    """Successive samples, from step `first` to step `last`."""

    first: int
    last: int
    low: float
    high: float
    """Of the finite sizes above zero. Without any, `low` is infinite and `high` is zero."""
    marks: int
    update: float | None = None
    """The norm of an optimiser's latest update, over that of the weight."""

    @property
    def largest(self) -> float:
        return math.inf if self.marks & ~SizeMark.ZERO else self.high

    def joined(self, later: StepSpan) -> StepSpan:
        low, high = min(self.low, later.low), max(self.high, later.high)
        update = self.update if later.update is None else later.update
        return StepSpan(self.first, later.last, low, high, self.marks | later.marks, update)


class Sample(NamedTuple):
    step: int
    size: float
    mark: int
    is_after_gap: bool
    """The step before it has no sample, so what it shows may have begun earlier."""


@dataclass
class SizeHistory:
    """A size is the root mean square of the layer's `.grad`s after a backward pass."""

    spans: list[StepSpan] = field(default_factory=list)
    samples: int = 0
    width: int = 1
    """The samples in a full span. It doubles whenever there are too many spans."""
    start: Sample | None = None
    peak: Sample | None = None
    """The first and the largest of the finite sizes above zero."""
    end: Sample | None = None
    since: Sample | None = None
    """From here to the end, every sample has the same mark."""
    first_bad: Sample | None = None
    elements: int = 0
    first_norm: float = 0.0

    def add(self, step: int, norm: float, elements: int = 1, *, is_scaled: bool = False) -> None:
        if not self.samples:
            self.elements, self.first_norm = elements, norm
        size = norm / math.sqrt(elements)
        bad = SizeMark.OVERFLOW if is_scaled else SizeMark.NOT_FINITE
        mark = int(SizeMark.ZERO if size == 0 else 0 if math.isfinite(size) else bad)
        sample = Sample(step, size, mark, self.end is not None and self.end.step < step - 1)
        if self.end is None or self.end.mark != mark:
            self.since = sample
        if mark == SizeMark.NOT_FINITE:
            self.first_bad = self.first_bad or sample
        if not mark and (self.peak is None or size > self.peak.size):
            self.start, self.peak = self.start or sample, sample
        self.end = sample
        self._extend(StepSpan(step, step, math.inf if mark else size, 0.0 if mark else size, mark))

    def _extend(self, span: StepSpan) -> None:
        if self.samples == MAX_SPANS * self.width:
            self.spans = list(map(StepSpan.joined, self.spans[::2], self.spans[1::2]))
            self.width *= 2
        self.spans.append(self.spans.pop().joined(span) if self.samples % self.width else span)
        self.samples += 1

    def note_update(self, ratio: float) -> None:
        if self.spans:
            self.spans[-1] = self.spans[-1]._replace(update=ratio)
