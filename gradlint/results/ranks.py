"""What a rank leaves for the supervisor to hold against the other ranks."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field

from gradlint.core.findings import Finding
from gradlint.results.checksums import Checksum

Group = tuple[int, ...]
"""The global ranks of a process group."""
ParameterKey = tuple[str, int]
"""A parameter's name, and its place in the order in which parameters were made."""


class Tie(enum.Enum):
    """What makes the ranks of a group train one model."""

    GRADIENTS = enum.auto()
    ACTIVATIONS = enum.auto()
    ROUTING = enum.auto()
    """An all-to-all, behind which lie experts."""


@dataclass(frozen=True)
class Role:
    """How the model uses a parameter whose elements are all alike, as a gain or a bias."""

    neighbours: frozenset[ParameterKey] = frozenset()
    """The nearest matrices before and after it, with no custom Function in between."""
    is_in_norm: bool = False
    is_shared_by_heads: bool = False


@dataclass
class Copy:
    """One rank's copy of a parameter, at one step."""

    before: Hashable
    """Equal only if the weights are, bit for bit. None for a tensor that cannot be read."""
    gradient: Checksum | None
    dimensions: int
    role: Role | None = None
    """None unless its elements were all alike at the first step."""
    is_declared_local: bool = False
    wrapper: Group | None = None
    """The group of the DDP that holds it."""
    finding: Finding | None = None
    """To be reported if the copies drift apart. `{names}` stands for the parameters."""
    after: Hashable = None


@dataclass
class RankStep:
    copies: dict[ParameterKey, Copy]
    ties: set[tuple[Tie, Group]]
    looks_like_local_sgd: bool


@dataclass
class Crossing:
    """A raw collective on a value in the graph, and the gradient that came back to it."""

    checksum: Checksum | None
    if_equal: Finding | None
    if_different: Finding | None


@dataclass
class RankRecord:
    """What one rank of one job has recorded for the comparison between ranks."""

    steps: dict[tuple[int, int], RankStep] = field(default_factory=dict)
    """By optimiser and step."""
    averages_weights: bool = False
    """Between steps, as local SGD does."""
    is_cut_short: bool = False
    """The trace ended the program, which had more steps to run."""
    crossings: dict[Hashable, Crossing] = field(default_factory=dict)
    """Under keys that the ranks of the collective's group share."""
