"""A tensor in a few numbers, by which the supervisor compares ranks without a collective."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

_ROUNDING = 0.02
"""Ranks that repeat one computation in half precision may differ by this much."""


class Checksum(NamedTuple):
    norm: float
    sums: tuple[float, ...]
    """The sum of all the elements, and then sums of some at regular strides."""

    def in_any_order(self) -> Checksum:
        return Checksum(self.norm, self.sums[:1])


def are_finite(checksums: Sequence[Checksum]) -> bool:
    return all(math.isfinite(value) for each in checksums for value in (each.norm, *each.sums))


def differ(checksums: Sequence[Checksum]) -> bool:
    """By more than rounding explains."""
    norm = max(each.norm for each in checksums)
    columns = zip(*((each.norm, *each.sums) for each in checksums), strict=True)
    return are_finite(checksums) and any(
        max(values) - min(values) > _ROUNDING * max(norm, *map(abs, values)) for values in columns
    )
