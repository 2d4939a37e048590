"""What one run of a comparison is asked to do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gradlint.runtime.compare.matching import Link
from gradlint.runtime.compare.moments import Moments


@dataclass(frozen=True)
class Start:
    """A value for one weight to start from, in place of the one that the program gives it."""

    natural: Moments
    """The weight is recognised by the value that the program gave it in an earlier run."""
    position: int | None
    """Where that value is not enough, also by its position among the optimisers' parameters."""
    file: Path


@dataclass(frozen=True)
class Plan:
    steps: int
    at_backward: bool = False
    """End each step at a backward pass, even if the program has an optimiser."""
    guide: Path | None = None
    """The reference's recording. Each step is given its gradients, once its own are recorded."""
    links: Mapping[int, Sequence[Link]] | None = None
    """By rank. None lets the run match its parameters with the guide's."""
    starts: Mapping[int, Sequence[Start]] = field(default_factory=dict)
    """By rank."""
    generators: Mapping[int, bytes] = field(default_factory=dict)
    """By rank, a state for torch's generator to take when the first optimiser is built."""
    perturbation: float = 0.0
    """Move each element of the `starts` by this share of its size."""
    without_dropout: bool = False
    is_eager: bool = False
    """Ignore `torch.compile`, so that the ops inside it can be seen."""
