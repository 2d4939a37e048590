"""What the program has told other ranks, and what DDP was asked to do."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradlint.results.ranks import Group
from gradlint.runtime.sites import Line


class CommunicationPattern(enum.Enum):
    SUM = enum.auto()
    MEAN = enum.auto()
    OTHER_REDUCTION = enum.auto()
    BROADCAST = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    ALL_TO_ALL = enum.auto()


class Collective(NamedTuple):
    name: str
    pattern: CommunicationPattern
    group: Group
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    is_raw: bool
    """The collective is outside any custom Function and any backward pass."""


@dataclass(eq=False)
class Wrapper:
    """A `DistributedDataParallel`."""

    module: weakref.ref[DistributedDataParallel]
    group: Group
    parameters: frozenset[int]
    """The ids of those that it averages."""
    ignored: frozenset[int]
    built_at: Line | None
    forwards: dict[bool, Line | None] = field(default_factory=dict)
    """Since its last backward pass, by whether they asked for an all-reduce."""


def wrapper_of(wrappers: Sequence[Wrapper], parameter: Tensor) -> Wrapper | None:
    alive = (each for each in reversed(wrappers) if each.module() is not None)
    return next((each for each in alive if id(parameter) in each.parameters), None)
