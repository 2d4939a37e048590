"""Which of a call's tensors were the same on all ranks in the real step."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from torch import Tensor

from gradlint.runtime.numerics.vectors import as_real, norm, random_vector
from gradlint.runtime.ranks.team import Team

_Key = TypeVar("_Key", bound=Hashable)
_PROJECTIONS = 4


class _Sketch(NamedTuple):
    shape: tuple[int, ...]
    size: float
    projections: list[float]


class Likeness(NamedTuple):
    is_equal: bool
    spread: float
    """How far equal copies are apart all the same, relative to their size."""
    is_zero: bool
    is_equal_in_part: bool
    """Some ranks hold copies and others do not, as on a mesh of several axes."""


def compare(
    team: Team, tensors: Mapping[_Key, Tensor | None], tolerance: float
) -> dict[_Key, Likeness]:
    """For the keys of all ranks, in an order that is the same on all."""
    gathered = team.gather({key: _sketch(tensor) for key, tensor in tensors.items()})
    keys = dict.fromkeys(key for sketches in gathered for key in sketches)
    return {key: _likeness([each.get(key) for each in gathered], tolerance) for key in keys}


def _sketch(tensor: Tensor | None) -> _Sketch | None:
    if tensor is None:
        return None
    values = as_real(tensor).nan_to_num(0, 0, 0)
    probes = (random_vector(len(values), values.device, 90 + n) for n in range(_PROJECTIONS))
    return _Sketch(tuple(tensor.shape), norm(values), [float(values @ each) for each in probes])


def _likeness(sketches: list[_Sketch | None], tolerance: float) -> Likeness:
    spread = max(_distance(sketches[0], each) for each in sketches)
    filled = [each for each in sketches if each is not None and each.size]
    has_copies = any(_distance(*pair) <= tolerance for pair in itertools.combinations(filled, 2))
    is_equal = spread <= tolerance
    return Likeness(is_equal, spread if is_equal else 0.0, not filled, has_copies and not is_equal)


def _distance(first: _Sketch | None, second: _Sketch | None) -> float:
    if first is None or second is None or first.shape != second.shape:
        return math.inf
    gap = math.dist(first.projections, second.projections) / math.sqrt(_PROJECTIONS)
    return gap and gap / max(first.size, second.size)
