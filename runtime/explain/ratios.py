"""The pattern in the ratios of claimed to measured gradient, if the elements show one."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradlint.runtime.explain.elements import Element

_CHANCE = 1e-3
"""An axis is named only if shuffled ratios would line up as well more seldom than this."""
_FEWEST = 3
_SOME = 0.1
"""A wrong formula is right here and there, so it takes this share of right elements to matter."""
_MOST_AXES = 6


@dataclass(frozen=True)
class Ratios:
    pattern: str
    """dropped, spurious, constant, axes, some, none or unclear."""
    factor: float | None = None
    """The ratio that all the wrong elements share."""
    axes: tuple[int, ...] = ()
    """The ratio depends on the index along these, and on no other."""


def ratios_of(elements: Sequence[Element], shape: Sequence[int]) -> Ratios:
    wrong = [each for each in elements if each.is_wrong]
    if wrong and not any(each.claimed for each in elements):
        return Ratios("dropped")
    if wrong and all(abs(each.measured) <= each.noise for each in elements):
        return Ratios("spurious")
    resolved = [each for each in elements if each.ratio is not None]
    if not wrong or len(resolved) < _FEWEST:
        return Ratios("unclear")
    if (factor := _shared_ratio(elements)) is not None:
        return Ratios("constant", factor)
    if axes := _governing_axes(elements, shape):
        return Ratios("axes", axes=axes)
    # An element is shown to be right only if the error of the wrong ones would have shown in it.
    errors = sorted(each.error / max(abs(each.measured), abs(each.claimed)) for each in wrong)
    noise = errors[len(errors) // 2] / 10
    right = [e for e in resolved if not e.is_wrong and e.noise <= noise * abs(e.measured)]
    if len(right) >= max(2, _SOME * len(elements)):
        return Ratios("some", _shared_ratio(wrong))
    return Ratios("none")


def _has_ratio(element: Element, ratio: float) -> bool:
    """The ratio is another element's, and so has as much noise again."""
    return abs(element.claimed - ratio * element.measured) <= 2 * abs(ratio) * element.noise


def _shared_ratio(elements: Sequence[Element]) -> float | None:
    clearest = min(elements, key=lambda e: e.noise / abs(e.measured) if e.measured else math.inf)
    ratio = clearest.ratio
    return ratio if ratio is not None and all(_has_ratio(e, ratio) for e in elements) else None


def _governing_axes(elements: Sequence[Element], shape: Sequence[int]) -> tuple[int, ...]:
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for count in range(1, len(axes) if len(axes) <= _MOST_AXES else 0):
        for chosen in itertools.combinations(axes, count):
            groups = collections.defaultdict(list)
            for element in elements:
                groups[tuple(element.index[axis] for axis in chosen)].append(element)
            if all(map(_may_share_ratio, groups.values())):
                others = (axis for axis in axes if axis not in chosen)
                if all(_chance([*groups.values()], axis, elements) < _CHANCE for axis in others):
                    return chosen
    return ()


def _may_share_ratio(group: Sequence[Element]) -> bool:
    return all(each.ratio is None for each in group) or _shared_ratio(group) is not None


def _chance(groups: Sequence[Sequence[Element]], axis: int, elements: Sequence[Element]) -> float:
    """That ratios drawn from all the elements would stay the same along this axis of each group."""
    chance = 1.0
    for group in groups:
        repeats = len({each.index[axis] for each in group if each.ratio is not None}) - 1
        if repeats > 0 and (ratio := _shared_ratio(group)) is not None:
            alike = sum(_has_ratio(each, ratio) for each in elements)
            chance *= ((alike - 1) / (len(elements) - 1)) ** repeats
    return chance
