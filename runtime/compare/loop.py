"""Finds what the training loop does differently: to `.grad` before a step, and in the update."""

from __future__ import annotations

import linecache
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradlint.core.findings import Location
from gradlint.runtime.compare.cause import Cause, Phase
from gradlint.runtime.compare.differences import Comparison, Difference, common_factor, steps_of
from gradlint.runtime.compare.pairing import Graph
from gradlint.runtime.compare.recording import Pass, Recording, Write

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_CLEARINGS = ("an assignment", "zero_", "_foreach_zero_")
_LEAST_TOLERANCE = 1e-4

Norms = dict[int, float]
"""The norm of each `.grad`, by the index of its weight."""


class _History(NamedTuple):
    """What became of the gradients between a step's last backward pass and the step."""

    writes: list[Write]
    states: list[Norms]
    """Before each write, or after backward if there is none. A loss scale is divided out first."""


class Loop:
    def __init__(
        self, comparison: Comparison, differences: Sequence[Difference], own: Graph, other: Graph
    ) -> None:
        self._comparison, self._differences = comparison, differences
        self._own, self._other = own, other
        self._passes, self._their_passes = (
            graph.run.first.passes[graph.passes.start : graph.passes.stop] for graph in (own, other)
        )
        self._history, self._their_history = _history(own), _history(other)
        step, every = differences[0].step, own.run.first.steps.values()
        self.step_line = next(steps[step - 1].line for steps in every if len(steps) >= step)

    @property
    def backward_line(self) -> Location | None:
        return self._passes[-1].line if self._passes else self.step_line

    def redraw(self) -> Cause | None:
        line = next((each.redraw for each in self._passes if each.redraw), None)
        detail = "dropout draws another mask when this checkpoint is recomputed"
        return Cause(Phase.BACKWARD, line, detail) if line else None

    def unheld_weights(self) -> Cause | None:
        """For weights that get a gradient in both programs, but an optimiser's step in only one."""
        significant = [each for each in self._differences if each.is_significant]
        reference, candidate = self._comparison.reference, self._comparison.candidate
        own = [bool(steps_of(candidate, each.rank, each.link.own)) for each in significant]
        theirs = [
            bool(steps_of(reference, reference.partner_of(each.rank), each.weight.index))
            for each in significant
        ]
        is_frozen = any(each.link.own in candidate.first.frozen_at for each in significant)
        if is_frozen or (any(own) and any(theirs)):
            return None
        built = next(steps[0].built for steps in candidate.first.steps.values() if steps)
        who = "the reference's optimisers do not" if any(own) else "no optimiser does"
        return Cause(Phase.LOOP, built, f"{who} step them")

    def cause(self) -> Cause | None:
        """None if backward already left the gradients different."""
        if not (self._passes and self._their_passes):
            return Cause(Phase.LOOP, self.step_line, "the step is given other gradients")
        return self._clearing() or self._between_passes() or self._ranks() or self._writes()

    def _clearing(self) -> Cause | None:
        indices = [each.link.own for each in self._differences if each.is_significant]
        theirs = [each.weight.index for each in self._differences if each.is_significant]
        is_stale = all(_has_any(each.norms_before, indices) for each in self._passes)
        if is_stale != all(_has_any(each.norms_before, theirs) for each in self._their_passes):
            who = "this program" if is_stale else "the reference"
            detail = f"only {who} adds to gradients that are left from before the step"
            return Cause(Phase.LOOP, self._passes[0].line, detail)
        line, their_line = _lost_at(self._passes, indices), _lost_at(self._their_passes, theirs)
        if line and not their_line:
            return Cause(Phase.LOOP, line, "this line clears gradients that no step has used")
        if their_line and not line:
            detail = "only this program adds to the gradients of an earlier backward pass"
            return Cause(Phase.LOOP, self.backward_line, detail, reference_line=their_line)
        return None

    def _between_passes(self) -> Cause | None:
        own, theirs = (
            [write for each in passes[:-1] for write in each.gradient_writes]
            for passes in (self._passes, self._their_passes)
        )
        known = {write.op for write in theirs}.union(_CLEARINGS)
        early = next((write for write in own if write.op not in known), None)
        detail = "this line changes the gradients before they are all added up"
        return Cause(Phase.LOOP, early.line, detail) if early else None

    def _ranks(self) -> Cause | None:
        by_link = defaultdict(list)
        for each in self._differences:
            by_link[each.link].append(each)
        is_single = len(self._comparison.reference.logs) == 1
        if is_single and any(
            abs(each.own_size - group[0].own_size) > each.limit
            for group in by_link.values()
            for each in group
        ):
            sums = (write.line for write in self._history.writes if write.op == "all_reduce")
            detail = "the ranks end with different gradients"
            return Cause(Phase.LOOP, next(sums, self.backward_line), detail)
        return None

    def _writes(self) -> Cause | None:
        (writes, states), (their_writes, their_states) = self._history, self._their_history
        their_states = [*their_states, {each.weight.index: each.size for each in self._differences}]
        equal = [
            number
            for number, state in enumerate(states)
            if any(self._has_factor(state, theirs, 1.0) for theirs in their_states)
        ]
        if equal and not writes:
            line = next((write.line for write in their_writes), None)
            detail = (
                "backward's gradients agree, but only the reference changes them before the step"
            )
            return Cause(Phase.LOOP, self.step_line, detail, reference_line=line)
        if equal:
            return _blame_write(writes[equal[-1]])
        known = {write.op for write in their_writes}
        if not (new := [write for write in writes if write.op not in known]):
            return None
        if any(write.op == "all_reduce" for write in writes):
            return _blame_write(new[-1])
        factor = self._factor(states[0], their_states[0])
        is_carried = self._is_final_factor(factor) and _UNSCALE not in (each.op for each in new)
        if is_carried or not self._has_factor(states[0], their_states[0], factor):
            return None
        return _blame_write(writes[0])

    def _is_final_factor(self, factor: float) -> bool:
        final = common_factor(self._differences)
        return final is not None and math.isclose(abs(final), factor, rel_tol=0.01)

    def weights_that_backward_got_wrong(self) -> list[int]:
        """Empty if all of backward's gradients differ from the reference's by one factor."""
        if common_factor(self._differences):
            return []
        own, theirs = self._history.states[0], self._their_history.states[0]
        wrong = [each.link.own for each in self._differences if each.is_significant]
        if len(wrong) < len(self._differences):
            return wrong
        factor = self._factor(own, theirs)
        return [each.link.own for each in self._outliers(own, theirs, factor)]

    def _comparable(self) -> list[Difference]:
        return [each for each in self._differences if each.link.is_whole and each.size > each.limit]

    def _factor(self, own: Norms, theirs: Norms) -> float:
        ratios = [
            own.get(each.link.own, 0.0) / theirs[each.weight.index]
            for each in self._comparable()
            if theirs.get(each.weight.index)
        ]
        return statistics.median(ratios) if ratios else 1.0

    def _outliers(self, own: Norms, theirs: Norms, factor: float) -> list[Difference]:
        return [
            each
            for each in self._comparable()
            if not math.isclose(
                own.get(each.link.own, 0.0),
                factor * theirs.get(each.weight.index, 0.0),
                rel_tol=max(each.resolution, _LEAST_TOLERANCE),
            )
        ]

    def _has_factor(self, own: Norms, theirs: Norms, factor: float) -> bool:
        return not self._outliers(own, theirs, factor)


def _history(graph: Graph) -> _History:
    if not graph.passes:
        return _History([], [{}])
    last = graph.run.first.passes[graph.passes[-1]]
    writes = last.gradient_writes[: last.writes_before_step]
    states = [_norms(graph.run, graph.passes[-1], number) for number in range(len(writes) + 1)]
    if writes and writes[0].op == _UNSCALE:
        writes, states = writes[1:], states[1:]
    return _History(writes, states[: len(writes) or 1])


def _norms(run: Recording, number: int, writes: int) -> Norms:
    """In one pass, after that many of its writes. Those of shards are put together."""
    squares: Norms = defaultdict(float)
    for log in run.logs.values():
        last = log.passes[number]
        states = [last.norms_after, *(write.norms_before for write in last.gradient_writes[1:])]
        is_final = 0 < writes >= (last.writes_before_step or 0)
        for index, norm in (last.norms_at_step if is_final else states[writes]).items():
            if log is run.first or log.weights[index].is_sharded:
                squares[index] += norm**2
    return {index: math.sqrt(square) for index, square in squares.items()}


def _has_any(norms: Norms, indices: Iterable[int]) -> bool:
    return any(norms.get(index) for index in indices)


def _lost_at(passes: Sequence[Pass], indices: Sequence[int]) -> Location | None:
    """The line that cleared a gradient between a backward pass and the step."""
    for this, following in zip(passes, [*passes[1:], None], strict=True):
        left = following.norms_before if following else this.norms_at_step
        if _has_any(this.norms_after, indices) and not _has_any(left, indices):
            return next((w.line for w in this.gradient_writes if w.op in _CLEARINGS), None)
    return None


def _blame_write(write: Write) -> Cause:
    detail = "this line changes the gradients otherwise than the reference does"
    return Cause(Phase.LOOP, write.line, detail)


def cause_of_update(comparison: Comparison, difference: Difference) -> Cause:
    """For an update that differs although it was given the same gradient."""
    reference, candidate = comparison.reference, comparison.candidate
    partner = reference.partner_of(difference.rank)
    own = steps_of(candidate, difference.rank, difference.link.own)[: difference.step]
    theirs = steps_of(reference, partner, difference.weight.index)[: difference.step]
    if not own:
        built = next(steps[0].built for steps in candidate.first.steps.values() if steps)
        return Cause(Phase.UPDATE, built, "no optimiser steps them")
    step, settings = own[-1], theirs[-1].settings if theirs else {}
    stepped = ((step.line, "the step"),)
    for key, value in step.settings.items():
        if key in settings and _differ(value, settings[key]):
            detail = f"`{key}` is {_shown(value)}, and in the reference {_shown(settings[key])}"
            line = step.built
            first = [each.first_settings.get(key) for each in (step, theirs[-1])]
            is_changed = _differ(value, first[0]) or _differ(settings[key], first[1])
            if is_changed and not (step.scheduled and _differ(*first)):
                line = step.scheduled or _assignment_to(key, step.line) or step.line
            return Cause(Phase.UPDATE, line, detail, stepped)
    known = {
        line.source_line().strip() for each in reference.first.passes for line in each.weight_writes
    }
    passes = candidate.logs[difference.rank].passes[step.passes.start : step.passes.stop]
    writes = [line for each in passes for line in each.weight_writes if line != step.line]
    new = [line for line in writes if line.source_line().strip() not in known]
    if line := next(iter((*new, *writes)), None):
        return Cause(Phase.UPDATE, line, "this line changes the weights otherwise", stepped)
    detail = "the optimiser makes another update from the same gradients"
    is_same = not (step.built and theirs and theirs[-1].built) or (
        step.built.source_line().strip() == theirs[-1].built.source_line().strip()
    )
    return Cause(Phase.UPDATE, step.line if is_same else step.built, detail, stepped)


def _assignment_to(key: str, near: Location | None) -> Location | None:
    """The only line of that file that sets the key of a group. No hook sees a write to a dict."""
    if near is None:
        return None
    pattern = re.compile(rf"""\w+\[["']{re.escape(key)}["']\]\s*[-+*/]?=(?!=)""")
    lines = enumerate(linecache.getlines(near.path), 1)
    found = [(number, match) for number, line in lines if (match := pattern.search(line))]
    if len(found) != 1:
        return None
    ((number, match),) = found
    return Location(near.path, number, match.start() + 1, number, match.end() + 1)


def _differ(one: object, other: object) -> bool:
    """Flags are left out: most choose a kernel, and not what it computes."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return any(map(_differ, one, other))
    if type(one) not in (int, float) or type(other) not in (int, float):
        return False
    assert isinstance(one, int | float) and isinstance(other, int | float)
    return not math.isclose(one, other, rel_tol=1e-6)


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
