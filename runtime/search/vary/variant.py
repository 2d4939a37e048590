"""A call's arguments with one thing changed."""

from __future__ import annotations

from dataclasses import dataclass

from gradlint.runtime.replay.arguments import Arguments, Key


@dataclass(frozen=True)
class Group:
    """Axes of one size that change together, and the integer options that change with them."""

    size: int
    axes: tuple[tuple[int, int], ...]
    """Pairs of an input and one of its axes."""
    options: tuple[Key, ...] = ()


@dataclass(frozen=True, eq=False)
class Variant:
    arguments: Arguments
    change: str
    """Completes "with ..."."""


@dataclass(frozen=True, eq=False)
class OfSize(Variant):
    group: Group
    size: int
    whole: Group | None = None
    """The group that this one was split from, where the point is that the two now differ."""


@dataclass(frozen=True, eq=False)
class OfRank(Variant):
    """A tensor has more or fewer axes, or broadcasts."""


@dataclass(frozen=True, eq=False)
class OfLayout(Variant):
    index: int
    layout: str


@dataclass(frozen=True, eq=False)
class OfOption(Variant):
    key: Key
    is_guess: bool = False
    """A value that the code does not name, and may not be meant for."""


@dataclass(frozen=True, eq=False)
class OfValues(Variant):
    indices: tuple[int, ...]
    """The tensors whose elements changed."""
    must_reach_more: bool = False
    """The variant is worth a check only if it runs something that has not run yet."""


@dataclass(frozen=True, eq=False)
class OfGradients(Variant):
    """Other inputs need a gradient."""
