"""The ways in which a program may count a tensor that all ranks hold.

Under data parallelism each rank has a loss of its own, and every copy counts. Under tensor
parallelism the copies are one tensor: each rank holds its whole gradient, which counts once.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class RankCopies(enum.Enum):
    """How an input is moved, and how the ranks' gradients for it add up."""

    SEPARATE = enum.auto()
    """Each rank's input is a variable of its own."""
    WHOLE = enum.auto()
    """The copies are one variable, and each rank has its whole gradient."""
    PARTS = enum.auto()
    """The copies are one variable, whose gradient is the sum over the ranks."""


class RankConvention(NamedTuple):
    copies: RankCopies
    counts_output_once: bool


@dataclass(frozen=True)
class Sides:
    """Both sides of `<vjp(v), u> = <v, J u>`, summed over the ranks."""

    claimed: float
    measured: float
    scale: float
    """What either side would be under random signs."""
    doubt: float
    """How far the measurement may be off."""

    def gap(self, factor: float = 1.0) -> float:
        """Beyond the doubt, relative to the scale, if backward is `factor` times the truth."""
        gap = abs(self.claimed / factor - self.measured) - self.doubt
        return 0.0 if gap <= 0 else gap / self.scale if self.scale else math.inf


def worst_gap(sides: Sequence[Sides], factor: float = 1.0) -> float:
    return max(each.gap(factor) for each in sides)


@dataclass(frozen=True)
class ConventionReading:
    """What the conventions that fit one input say of the program around it."""

    name: str
    has_whole_input: bool
    """The reading fits only if each rank holds the whole gradient of a replicated activation."""
    has_whole_output: bool
    splits_input: bool
    """The reading fits only if the ranks' equal gradients of an activation are yet to be summed."""
    averages_copies: bool
    """The same, and forward only passes the copies on, so backward is there to sum."""
    sums_output: bool
    """The reading fits only if the ranks' equal incoming gradients are yet to be summed."""


def contradicts(reading: ConventionReading, others: Sequence[ConventionReading]) -> bool:
    """Whether it counts every copy, where its counterparts count one.

    A split that divides by the world size makes up for a gather that multiplies by it.
    """
    if reading.sums_output and not any(each.splits_input for each in others):
        return any(each.has_whole_input for each in others)
    if reading.splits_input and not any(each.sums_output for each in others):
        return reading.averages_copies or any(each.has_whole_output for each in others)
    return False
