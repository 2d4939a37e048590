"""The size of one layer's gradient over the steps, in bounded room that loses no extreme."""

from __future__ import annotations

import enum
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_SPANS = 32
_JOINED_AT_ONCE = 8
_DECADES_PER_RUN = 4
"""Makes time comparable with size: a span as long as the run hides as much as one this tall."""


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
    """With `low`, bounds the finite sizes above zero. Without any, `low` is infinite and `high` is
    zero."""
    marks: int
    update: float | None = None
    """The norm of an optimiser's latest update, over that of the weight."""

    @property
    def steps(self) -> int:
        return self.last - self.first + 1

    @property
    def decades(self) -> float:
        return math.log10(self.high) - math.log10(self.low) if self.high else 0.0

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

    def when(self, word: str = "at") -> str:
        """For example "at step 12", or "by step 12" if it may have begun earlier."""
        return f"{'by' if self.is_after_gap else word} step {self.step:,}"


@dataclass
class SizeHistory:
    """A size is the root mean square of the layer's `.grad`s after a backward pass."""

    spans: list[StepSpan] = field(default_factory=list)
    """Long where the size is steady, and down to single steps where it changes fast."""
    samples: int = 0
    start: Sample | None = None
    least: Sample | None = None
    peak: Sample | None = None
    """The first, the least and the largest of the finite sizes above zero."""
    end: Sample | None = None
    since: Sample | None = None
    """From here to the end, every sample has the same mark."""
    first_bad: Sample | None = None
    elements: int = 0
    tied_to: frozenset[str] = frozenset()
    """The other layers that hold one of its parameters."""

    def add(self, step: int, norm: float, elements: int = 1, *, is_scaled: bool = False) -> None:
        if not self.samples:
            self.elements = elements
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
        if not mark and (self.least is None or size < self.least.size):
            self.least = sample
        self.end = sample
        self.samples += 1
        self._extend(StepSpan(step, step, math.inf if mark else size, 0.0 if mark else size, mark))

    def _extend(self, span: StepSpan) -> None:
        # However long a run goes on with NaN, that takes no room from the steps that led to it.
        if self.spans and self.spans[-1].marks == span.marks == SizeMark.NOT_FINITE:
            span = self.spans.pop().joined(span)
        elif len(self.spans) == MAX_SPANS:
            self._make_room()
        self.spans.append(span)

    def _make_room(self) -> None:
        """Joins the neighbouring spans that are most alike."""
        spans = self.spans
        run = spans[-1].last - spans[0].first + 1
        losses = [_loss(earlier, later, run) for earlier, later in itertools.pairwise(spans)]
        chosen: set[int] = set()
        for index in sorted(range(len(losses)), key=losses.__getitem__)[:_JOINED_AT_ONCE]:
            if chosen.isdisjoint((index - 1, index + 1)):
                chosen.add(index)
        for index in sorted(chosen, reverse=True):
            spans[index : index + 2] = [spans[index].joined(spans[index + 1])]

    def note_update(self, ratio: float) -> None:
        if self.spans:
            self.spans[-1] = self.spans[-1]._replace(update=ratio)


def _loss(earlier: StepSpan, later: StepSpan, run: int) -> tuple[bool, float]:
    """What joining two spans would hide, in a run of so many steps. A change of mark is worst."""
    both = earlier.joined(later)
    taller = both.decades - max(earlier.decades, later.decades)
    return earlier.marks != later.marks, taller + _DECADES_PER_RUN * both.steps / run
