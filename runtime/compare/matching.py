"""Finds each parameter's partner in the reference: by name, by value, then by order and shape."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradlint.runtime.compare.moments import Moments, rounding_step

_WHOLE = (0, None)


@dataclass(frozen=True)
class Weight:
    """A tensor that a program trains, or a frozen parameter that it uses."""

    index: int
    name: str
    path: str
    """Inside its outermost module, without what wrappers add. Empty if no module holds it."""
    shape: tuple[int, ...]
    """The shape of the whole tensor, also if it is sharded."""
    dtype: torch.dtype
    first_use: int | None
    """The weight's place in the order in which the program first computed with its weights."""
    position: int | None
    """The weight's place among the parameters of all optimisers; None if none holds it."""
    initial: Moments | None
    """The moments of this rank's part of the initial value."""
    is_constant: bool
    """All its initial elements are equal."""
    is_sharded: bool = False
    is_parameter: bool = True


@dataclass(frozen=True)
class Link:
    """Rows of one of the program's own weights that stand for rows of one of the reference's."""

    own: int
    reference: int
    own_rows: tuple[int, int | None] = _WHOLE
    reference_rows: tuple[int, int | None] = _WHOLE
    reference_columns: tuple[int, int | None] = _WHOLE
    is_transposed: bool = False
    is_guess: bool = False
    """The parts of a fused weight were taken to lie one after another, without evidence."""

    @property
    def is_whole(self) -> bool:
        return self.own_rows == self.reference_rows == self.reference_columns == _WHOLE

    def own_part(self, tensor: Tensor) -> Tensor:
        """A view, if the tensor is contiguous."""
        matrix = _as_matrix(tensor)
        return (matrix.T if self.is_transposed else matrix)[slice(*self.own_rows)]

    def reference_part(self, tensor: Tensor) -> Tensor:
        return _as_matrix(tensor)[slice(*self.reference_rows), slice(*self.reference_columns)]


def covers(links: Iterable[Link], weight: Weight) -> bool:
    """Whether each element of one of the reference's weights is in one of these links to it."""
    parts = {Link(0, 0, _WHOLE, link.reference_rows, link.reference_columns) for link in links}
    whole = torch.zeros(()).expand(_matrix_shape(weight.shape))
    return bool(parts) and sum(p.reference_part(whole).numel() for p in parts) >= whole.numel()


Values = Callable[[Weight], Tensor]
"""Loads a weight's initial value."""


def _matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Convolutions, and the linear layers that replace them, have one shape as matrices."""
    first, *rest = [size for size in shape if size != 1] or [1]
    return first, math.prod(rest)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(_matrix_shape(tensor.shape))


def are_equal(one: Tensor, other: Tensor) -> bool:
    """Up to one rounding step of the coarser dtype."""
    if one.dtype is other.dtype and torch.equal(one, other):
        return True
    step = max(rounding_step(one.dtype), rounding_step(other.dtype))
    wide = torch.complex128 if one.is_complex() or other.is_complex() else torch.float64
    one, other = one.to(wide).nan_to_num(0, 0, 0), other.to(wide).nan_to_num(0, 0, 0)
    return one.shape == other.shape and bool((one - other).norm() <= step * other.norm())


class Matcher:
    def __init__(self, own_values: Values, reference_values: Values, rank: int, ranks: int) -> None:
        """`ranks` is the most parts that the program may have cut a weight into."""
        self._rank, self._ranks = rank, ranks
        self._own_values, self._reference_values = own_values, reference_values

    def match(
        self, own: Sequence[Weight], reference: Sequence[Weight], *, by_value: bool
    ) -> list[Link]:
        links: list[Link] = []
        stages: list[Callable[[Sequence[Weight], Sequence[Weight]], Iterable[Link]]] = [
            self._by_name,
            self._by_value,
            functools.partial(self._as_slices, needs_evidence=True),
            self._by_order,
            functools.partial(self._as_slices, needs_evidence=False),
        ]
        if not by_value:
            stages.remove(self._by_value)
        for stage in stages:
            links += stage(own, reference)
            taken, partners = {link.own for link in links}, {link.reference for link in links}
            own = [weight for weight in own if weight.index not in taken]
            reference = [weight for weight in reference if weight.index not in partners]
        return links

    def _by_name(self, own: Sequence[Weight], reference: Sequence[Weight]) -> Iterator[Link]:
        """Numbers count only if they all agree: one more layer in a `Sequential` shifts them."""
        partners = _by_stem(reference)
        for stem, group in _by_stem(own).items():
            others = partners.get(stem, [])
            if len(group) != len(others):
                continue
            paths = {weight.path for weight in group}
            if len(paths) == len(group) and paths == {weight.path for weight in others}:
                group, others = (sorted(each, key=lambda w: w.path) for each in (group, others))
            else:
                group, others = _in_order(group, others)
            yield from map(self._whole, group, others)

    def _by_value(self, own: Sequence[Weight], reference: Sequence[Weight]) -> Iterator[Link]:
        own, left = _in_order(own, reference)
        for weight in own:
            for other in left:
                if not weight.is_constant and (link := self._equal_link(weight, other)):
                    left.remove(other)
                    yield link
                    break

    def _as_slices(
        self, own: Sequence[Weight], reference: Sequence[Weight], *, needs_evidence: bool
    ) -> Iterator[Link]:
        """For weights that the program spreads over its ranks by hand, as Megatron does."""
        own, reference = _in_order(own, reference)
        left = list(reference)
        for weight in (each for each in own if not each.is_sharded):
            options = [(o, cuts) for o in reference if (cuts := self._slices(weight, o))]
            if equal := next(self._equal_slices(weight, options), None):
                yield equal
                continue
            for other, cuts in options:
                if other in left and (not needs_evidence or weight.path == other.path != ""):
                    left.remove(other)
                    yield cuts[self._rank % len(cuts)]
                    break

    def _slices(self, own: Weight, reference: Weight) -> list[Link]:
        """The equal parts of the reference's weight, by rows or columns, that have the shape."""
        (rows, columns), whole = _matrix_shape(own.shape), _matrix_shape(reference.shape)
        link = Link(own.index, reference.index)
        for count in range(2, self._ranks + 1):
            if whole == (count * rows, columns):
                link = replace(link, is_guess=columns > 1)
                spans = itertools.pairwise(range(0, whole[0] + 1, rows))
                return [replace(link, reference_rows=span) for span in spans]
            if whole == (rows, count * columns):
                spans = itertools.pairwise(range(0, whole[1] + 1, columns))
                return [replace(link, reference_columns=span) for span in spans]
        return []

    def _equal_slices(
        self, own: Weight, options: Sequence[tuple[Weight, list[Link]]]
    ) -> Iterator[Link]:
        for other, links in options:
            if not (own.is_constant or other.is_sharded):
                value, whole = self._own_values(own), self._reference_values(other)
                for link in links:
                    if are_equal(link.own_part(value), link.reference_part(whole)):
                        yield replace(link, is_guess=False)

    def _by_order(self, own: Sequence[Weight], reference: Sequence[Weight]) -> Iterator[Link]:
        """Matrices of one width are paired in the order of their use, a fused one with several."""
        own, reference = _in_order(own, reference)
        for width in dict.fromkeys(_matrix_shape(weight.shape)[1] for weight in own):
            mine, theirs = (
                [weight for weight in side if _matrix_shape(weight.shape)[1] == width]
                for side in (own, reference)
            )
            while mine and theirs:
                if links := self._first_links(mine, theirs):
                    yield from links
                    del mine[: len({link.own for link in links})]
                    del theirs[: len({link.reference for link in links})]
                else:
                    max(mine, theirs, key=lambda side: sum(map(_rows, side))).pop(0)

    def _first_links(self, own: list[Weight], reference: list[Weight]) -> list[Link]:
        if _rows(own[0]) == _rows(reference[0]):
            return [self._whole(own[0], reference[0])]
        if parts := _parts_of(own[0], reference):
            spans = self._spans(own[0], self._own_values, parts, self._reference_values)
            return [
                Link(own[0].index, part.index, own_rows=rows, is_guess=is_guess)
                for part, rows, is_guess in spans
            ]
        if parts := _parts_of(reference[0], own):
            spans = self._spans(reference[0], self._reference_values, parts, self._own_values)
            return [
                Link(part.index, reference[0].index, reference_rows=rows, is_guess=is_guess)
                for part, rows, is_guess in spans
            ]
        return []

    @staticmethod
    def _spans(
        fused: Weight, fused_values: Values, parts: list[Weight], part_values: Values
    ) -> Iterator[tuple[Weight, tuple[int, int], bool]]:
        """Each part, its rows in the fused weight, and whether they are only a guess."""
        is_readable = not any(weight.is_sharded for weight in (fused, *parts))
        whole, start = _as_matrix(fused_values(fused)) if is_readable else None, 0

        def lies_next(part: Weight) -> bool:
            rows = whole[start : start + _rows(part)] if whole is not None else None
            return rows is not None and are_equal(rows, _as_matrix(part_values(part)))

        while parts:
            found = next(filter(lies_next, parts), None)
            part = found or parts[0]
            yield part, (start, start + _rows(part)), found is None
            start += _rows(part)
            parts = [other for other in parts if other is not part]

    def _whole(self, own: Weight, reference: Weight) -> Link:
        return self._equal_link(own, reference) or Link(own.index, reference.index)

    def _equal_link(self, own: Weight, reference: Weight) -> Link | None:
        """None unless the two start from the same value, or from each other's transpose."""
        if own.is_sharded or reference.is_sharded or not (own.initial and reference.initial):
            return None
        step = 32 * max(rounding_step(own.dtype), rounding_step(reference.dtype))
        if not own.initial.has_elements_of(reference.initial, step):
            return None
        straight = Link(own.index, reference.index)
        value, other = self._own_values(own), _as_matrix(self._reference_values(reference))
        links = (straight, replace(straight, is_transposed=True))
        return next((link for link in links if are_equal(link.own_part(value), other)), None)


def _rows(weight: Weight) -> int:
    return _matrix_shape(weight.shape)[0]


def _parts_of(fused: Weight, others: list[Weight]) -> list[Weight]:
    """The first few of the others, if their rows add up to those of the fused weight."""
    rows = 0
    for count, other in enumerate(others, 1):
        if (rows := rows + _rows(other)) == _rows(fused):
            return others[:count]
    return []


def _by_stem(weights: Sequence[Weight]) -> dict[object, list[Weight]]:
    groups: dict[object, list[Weight]] = defaultdict(list)
    for weight in weights:
        if weight.path:
            groups[re.sub(r"\d+", "#", weight.path), _matrix_shape(weight.shape)].append(weight)
    return dict(groups)


def _in_order(
    own: Sequence[Weight], reference: Sequence[Weight]
) -> tuple[list[Weight], list[Weight]]:
    """In the order of first use if both programs showed it, and otherwise as they were built."""
    if not all(any(weight.first_use is not None for weight in side) for side in (own, reference)):
        return list(own), list(reference)

    def first_use(weight: Weight) -> float:
        return math.inf if weight.first_use is None else weight.first_use

    return sorted(own, key=first_use), sorted(reference, key=first_use)
