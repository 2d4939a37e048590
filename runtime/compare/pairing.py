"""Finds the values of one program's step again in the other's, whatever ops computed them."""

from __future__ import annotations

import bisect
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from gradlint.core.findings import Location
from gradlint.runtime.compare.moments import Moments
from gradlint.runtime.compare.recording import Chunk, Recording, Role, Value

LEAST_TOLERANCE = 3e-5


@dataclass(frozen=True, eq=False)
class Form:
    """A value, or the sum of the values that one line computes for the parts of a batch."""

    values: tuple[Value, ...]
    moments: Moments
    gradient: Moments | None
    is_of_copies: bool = False
    """The values are one tensor, on several ranks, and `gradient` adds up their gradients."""


def reachable(starts: Iterable[Value], edges: Callable[[Value], Iterable[Value]]) -> set[Value]:
    found = set(starts)
    stack = list(found)
    while stack:
        for value in edges(stack.pop()):
            if value not in found:
                found.add(value)
                stack.append(value)
    return found


class Graph:
    """All that the losses of one step were computed from, on every rank."""

    def __init__(self, run: Recording, passes: range, *, with_dead_ends: bool = False) -> None:
        """`with_dead_ends` adds what was computed from the weights and never reached backward."""
        self.run, self.passes = run, passes
        self.roots: list[Value] = []
        self.values: list[Value] = []
        """By rank, and then in the order in which they were computed."""
        self.rank: dict[Value, int] = {}
        self.inputs: dict[Value, list[Value]] = {}
        self.inner: dict[Value, Value] = {}
        self._gradients: dict[Value, Moments] = {}
        self._groups: dict[object, list[Value]] = defaultdict(list)
        for rank in run.logs:
            self._read(rank, with_dead_ends)
        self.consumers: dict[Value, list[Value]] = defaultdict(list)
        self.with_data: set[Value] = set()
        for value in self.values:
            for each in self.inputs[value]:
                self.consumers[each].append(value)
            is_source = value.role is Role.DATA or (value.role is Role.RANDOM and not value.inputs)
            if is_source or not self.with_data.isdisjoint(self.sources(value)):
                self.with_data.add(value)
        self.forms: dict[Value, list[Form]] = defaultdict(list)
        for group in dict.fromkeys(
            [*((v,) for v in self.values), *map(tuple, self._groups.values())]
        ):
            for form in self._forms_of(group):
                for value in group:
                    self.forms[value].append(form)

    def sources(self, value: Value) -> list[Value]:
        """A value's inputs, and for a custom Function also what its forward computed."""
        return [*self.inputs[value], *filter(None, [self.inner.get(value)])]

    @functools.cached_property
    def on_path(self) -> set[Value]:
        """The values outside the forward of custom Functions."""
        return reachable(self.roots, self.inputs.__getitem__)

    @functools.cached_property
    def lines(self) -> set[str]:
        """The text of each line that the step ran."""
        places = {value.place for value in self.values}
        lines = [line for place in places for line in (place.line, place.built, place.checkpoint)]
        lines += [value.hook for value in self.values]
        for each in self.run.first.passes:
            lines += [each.line, *each.weight_writes, *(w.line for w in each.gradient_writes)]
        return {line.source_line().strip() for line in lines if line}

    @property
    def is_transformed(self) -> bool:
        passes = self.run.first.passes[self.passes.start : self.passes.stop]
        return any(each.is_transformed for each in passes)

    def has_line(self, line: Location | None) -> bool:
        return line is None or line.source_line().strip() in self.lines

    def _read(self, rank: int, with_dead_ends: bool) -> None:
        passes, folder = self.run.logs[rank].passes, self.run.folders[rank]
        bounds = [each.next_value for each in passes]

        @functools.cache
        def chunk(number: int) -> tuple[dict[int, Value], dict[int, Moments]]:
            read: Chunk = folder.read(f"chunk.{number}")
            return {value.number: value for value in read.values}, read.gradients

        def find(numbers: Iterable[int]) -> list[Value]:
            return [chunk(bisect.bisect_left(bounds, n))[0][n] for n in numbers]

        def sources(value: Value) -> list[Value]:
            self.inputs[value] = find(value.inputs)
            if value.inner is not None:
                (self.inner[value],) = find([value.inner])
            return [each for each in self.sources(value) if each not in self.rank]

        found: list[Value] = []
        for number in self.passes[: max(0, len(passes) - self.passes.start)]:
            roots = find(passes[number].roots)
            self.roots += roots
            if with_dead_ends:
                roots = [*roots, *(v for v in chunk(number)[0].values() if v.is_differentiable)]
            new = sorted(reachable(roots, sources) - self.rank.keys(), key=lambda v: v.number)
            self.rank |= dict.fromkeys(new, rank)
            self._group(new)
            found += new
            for key, gradient in chunk(number)[1].items():
                self._gradients.update(dict.fromkeys(find([key]), gradient))
        self.values += sorted(found, key=lambda value: value.number)

    def _group(self, values: Sequence[Value]) -> None:
        """With the same call in other passes and ranks, and with all the calls from its place."""
        calls: Counter[object] = Counter()
        for value in values:
            key = (value.place, value.op)
            calls[key] += 1
            if value.role is not Role.WEIGHT:
                self._groups[key, calls[key]].append(value)
                self._groups[key].append(value)

    def _forms_of(self, group: tuple[Value, ...]) -> Iterator[Form]:
        if parts := [value.moments for value in group if value.moments]:
            moments = functools.reduce(Moments.plus, parts)
            gradients = [self._gradients[value] for value in group if value in self._gradients]
            gradient = functools.reduce(Moments.plus, gradients) if gradients else None
            if len(parts) > 1 and parts[0].size > 1 and len(set(parts)) == 1:
                yield Form(group, parts[0], gradient, is_of_copies=True)
            if len(parts) == 1 or moments.size > len(parts):
                yield Form(group, moments, gradient)
                return
            # The losses of the parts of a batch are added up, or averaged.
            for total in (moments.total, moments.total / len(parts)):
                yield Form(group, Moments(1, (), total, abs(total), total**2, 0.0), None)
            yield Form(group, moments, None)


class Pairing:
    """The values of one graph that the other graph also holds."""

    def __init__(self, own: Graph, other: Graph, tolerance: float) -> None:
        """`tolerance` is the relative noise of values that depend on the weights."""
        # Only the candidate has links. A fused weight is shared, though no value equals it.
        self._linked = {link.own for link in own.run.first.links}
        self._linked |= {link.reference for link in other.run.first.links}
        self.own, self.other, self.tolerance = own, other, tolerance
        self._index: dict[int, list[Form]] = defaultdict(list)
        for form in dict.fromkeys(form for forms in other.forms.values() for form in forms):
            self._index[_size_of(form)].append(form)
        for forms in self._index.values():
            forms.sort(key=_absolute)
        self._partners: dict[Form, list[Form]] = {}

    def pairs(self, value: Value) -> list[tuple[Form, Form]]:
        return [
            (form, other) for form in self.own.forms[value] for other in self._partners_of(form)
        ]

    def is_shared(self, value: Value) -> bool:
        return value.weight in self._linked or any(map(self._partners_of, self.own.forms[value]))

    def _partners_of(self, form: Form) -> list[Form]:
        if form not in self._partners:
            forms, size = self._index.get(_size_of(form), []), form.moments.absolute
            reach = 2 * max(self.tolerance, form.values[0].rounding) * size
            low = bisect.bisect_left(forms, size - reach, key=_absolute)
            high = bisect.bisect_right(forms, size + reach, key=_absolute)
            self._partners[form] = [each for each in forms[low:high] if self._agree(form, each)]
        return self._partners[form]

    def _agree(self, one: Form, other: Form) -> bool:
        values = (one.values[0], other.values[0])
        tolerance = max(LEAST_TOLERANCE, *(value.rounding for value in values))
        if any(value.is_learned for value in values):
            tolerance = max(tolerance, self.tolerance)
        if one.moments.size == 1:
            return one.moments.has_elements_of(other.moments, tolerance)
        return one.moments.is_close(other.moments, tolerance)

    @functools.cached_property
    def parted(self) -> list[Value]:
        """The values that only this graph holds, from which the two never meet again."""

        def sources(value: Value) -> list[Value]:
            return self.own.sources(value) if self._looks_behind(value) else []

        walked = reachable(self.own.roots, sources)
        return [value for value in self.own.values if value in walked and self._has_parted(value)]

    def _has_parted(self, value: Value) -> bool:
        return value.moments is not None and not self.is_shared(value)

    def _looks_behind(self, value: Value) -> bool:
        """A loss may hide a small difference in its inputs, if both programs compute it alike."""
        if not self.is_shared(value):
            return True
        is_scalar = value.moments is not None and value.moments.size == 1
        return is_scalar and any(other.values[0].op == value.op for _, other in self.pairs(value))


def _absolute(form: Form) -> float:
    return form.moments.absolute


def _size_of(form: Form) -> int:
    """Whole numbers are compared whatever their count, so that padding with zeros is no matter."""
    return 0 if form.values[0].is_integral else form.moments.size
