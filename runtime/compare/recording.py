"""What a run leaves on disk: one folder for each rank, with a log and a file for each tensor."""

from __future__ import annotations

import enum
import math
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlint.core.findings import Location
from gradlint.runtime.compare.matching import Link, Weight
from gradlint.runtime.compare.moments import FLOAT32_STEP, Moments


class Quantity(str, enum.Enum):
    GRADIENT = "gradient"
    WEIGHTS = "weights"
    """After the step of that number; step 0 holds the initial ones."""
    ELEMENTS = "elements"
    """The flat indices of the elements that this rank holds of a sharded weight."""
    TARGET = "target"
    """The reference's initial value, in this program's layout."""


class Place(NamedTuple):
    line: Location | None
    """The innermost line of the user's own code or, failing that, of an installed package."""
    inner: Location | None
    """The innermost line outside torch."""
    checkpoint: Location | None
    """The line that called `torch.utils.checkpoint` around this one."""
    module: int | None
    """The serial number of the innermost running module."""
    built: Location | None
    """The line that built that module."""


class Role(enum.Enum):
    WEIGHT = enum.auto()
    DATA = enum.auto()
    """Read from outside torch, or made where it was not seen."""
    RANDOM = enum.auto()
    COMPUTED = enum.auto()
    GRADIENT = enum.auto()
    """Made from a gradient, and so a part of backward that the program does by hand."""


@dataclass(slots=True, eq=False)
class Value:
    """One tensor of the forward pass."""

    number: int
    op: str
    role: Role
    place: Place
    inputs: tuple[int, ...]
    rounding: float
    """One rounding step of its dtype."""
    is_learned: bool
    """The value depends on a weight."""
    is_differentiable: bool
    is_integral: bool
    moments: Moments | None = None
    weight: int | None = None
    """The index of the weight that it is."""
    inner: int | None = None
    """For the output of a custom Function, the value that its forward returned."""
    backward: Location | None = None
    """The backward of that Function."""
    hook: Location | None = None
    """The line that registered a hook on its gradient."""


class Chunk(NamedTuple):
    """The values made since the previous backward pass, and the gradients of this one."""

    values: list[Value]
    gradients: dict[int, Moments]


class Draw(NamedTuple):
    """One use of dropout. Equal draws give equal masks."""

    rate: float
    signature: int


class Write(NamedTuple):
    """The first write that one line made to gradients, after a backward pass."""

    line: Location | None
    op: str
    norms_before: dict[int, float]


@dataclass
class Pass:
    """One backward pass, and what the loop did after it. Norms are those of `.grad`, by weight."""

    line: Location | None
    roots: list[int]
    next_value: int
    """All the values of its chunk have lower numbers."""
    draws: list[Draw]
    norms_before: dict[int, float]
    norms_after: dict[int, float] = field(default_factory=dict)
    gradient_writes: list[Write] = field(default_factory=list)
    writes_before_step: int | None = None
    """How many of those came before the first optimiser step, if one followed."""
    norms_at_step: dict[int, float] = field(default_factory=dict)
    weight_writes: list[Location] = field(default_factory=list)
    redraw: Location | None = None
    """A checkpointed dropout that drew another mask in backward than in forward."""
    is_transformed: bool = False
    """`torch.func` made it, which shows only its forward."""


@dataclass(frozen=True)
class Step:
    """One step of one weight."""

    passes: range
    line: Location | None
    overflowed: bool
    """A loss scaler skipped it."""
    settings: dict[str, Any]
    """The numbers and flags of the weight's group in its optimiser."""
    built: Location | None
    """The line that built the optimiser."""
    scheduled: Location | None
    """The line that last stepped a scheduler."""
    first_settings: dict[str, Any]
    """The group's settings when the optimiser was built."""


@dataclass
class Log:
    weights: list[Weight] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    links_by_order: list[Link] = field(default_factory=list)
    """What the links would be if equal initial values counted for nothing."""
    steps: dict[int, list[Step]] = field(default_factory=dict)
    """By weight."""
    passes: list[Pass] = field(default_factory=list)
    frozen_at: dict[int, Location] = field(default_factory=dict)
    """By weight, the line that switched off its `requires_grad`."""
    at_backward: bool = False
    precision: dict[str, float] = field(default_factory=dict)
    """One rounding step of each number format that the run computed in."""
    compiled: Location | None = None
    """The first line that called compiled code."""
    compiled_draws: bool = False
    """Compiled code draws random numbers, which a compiler may do in a way of its own."""
    seed: int | None = None
    generator: bytes = b""
    """The state of torch's generator for the CPU when the first optimiser was built."""
    errors: list[str] = field(default_factory=list)
    """Faults of gradlint's own."""


def load_tensor(file: Path) -> Tensor:
    """The file is one that this comparison wrote, and the restricted unpickler is slow."""
    tensor: Tensor = torch.load(file, weights_only=False)
    return tensor


class RankFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def file(self, quantity: Quantity, index: int, step: int = 0) -> Path:
        return self.path / f"{quantity.value}.{index}.{step}"

    def save(self, quantity: Quantity, index: int, step: int, tensor: Tensor) -> None:
        copy = tensor.detach().to("cpu", copy=True).contiguous()
        torch.save(copy, self.file(quantity, index, step))

    def load(self, quantity: Quantity, index: int, step: int = 0) -> Tensor | None:
        file = self.file(quantity, index, step)
        return load_tensor(file) if file.exists() else None

    def write(self, name: str, content: Log | Chunk) -> None:
        draft = self.path / f"{name}.draft"
        draft.write_bytes(pickle.dumps(content))
        draft.replace(self.path / name)

    def read(self, name: str) -> Any:
        return pickle.loads((self.path / name).read_bytes())


class Recording:
    def __init__(self, path: Path) -> None:
        self.path = path
        folders = [log.parent for log in path.glob("rank.*/log")]
        found = {int(folder.name.split(".")[1]): folder for folder in folders}
        self.has_unrelated_processes = len(folders) > len(found)
        """Several processes trained, and were not the ranks of one job."""
        self.folders = {rank: RankFolder(found[rank]) for rank in sorted(found)}
        self.logs: dict[int, Log] = {rank: each.read("log") for rank, each in self.folders.items()}

    @property
    def first(self) -> Log:
        """The log of the lowest rank, or an empty one if the program never trained."""
        return next(iter(self.logs.values()), Log())

    @property
    def steps(self) -> int:
        every = (steps for log in self.logs.values() for steps in log.steps.values())
        return max(map(len, every), default=0)

    @property
    def precision(self) -> tuple[float, str]:
        """The rounding step and the name of the coarsest number format."""
        formats = [
            (step, name) for log in self.logs.values() for name, step in log.precision.items()
        ]
        return min(formats, key=lambda each: (-each[0], each[1]), default=(FLOAT32_STEP, "float32"))

    def partner_of(self, rank: int) -> int:
        """The rank of this recording that a rank of another is held against."""
        return rank if rank in self.logs else min(self.logs)

    def whole(self, quantity: Quantity, rank: int, index: int, step: int) -> Tensor | None:
        """The tensor, put together from all the ranks if it is sharded."""
        weight = self.logs[rank].weights[index]
        if not weight.is_sharded:
            return self.folders[rank].load(quantity, index, step)
        whole, is_present = torch.zeros(math.prod(weight.shape), dtype=weight.dtype), False
        for folder, part in self._shards_of(weight, rank):
            if (values := folder.load(quantity, part.index, step)) is not None:
                whole[folder.load(Quantity.ELEMENTS, part.index)] = values.flatten().to(whole.dtype)
                is_present = True
        return whole.view(weight.shape) if is_present else None

    def _shards_of(self, weight: Weight, rank: int) -> Iterable[tuple[RankFolder, Weight]]:
        """The rank's own comes last, so that it prevails over replicas of it."""
        for other in sorted(self.logs, key=lambda each: each == rank):
            for part in self.logs[other].weights:
                if part.is_sharded and (part.name, part.shape) == (weight.name, weight.shape):
                    yield self.folders[other], part
