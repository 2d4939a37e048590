"""What a trace was asked to do."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass

from gradlint.core.domains import Declared
from gradlint.core.expectations import Expectation

TORCH_MISSING = (
    "`trace` needs PyTorch: run `pip install torch` in the environment that holds gradlint"
)


DEFAULT_STEPS = 3
"""How many optimiser steps are traced, or backward passes if the program has no optimiser."""
MOST_PASSES = 200
"""By default a program is ended after this many backward passes, whether it has stepped or not."""


class UnsupportedTorch(RuntimeError):
    """The installed torch lacks something that the tracer cannot do without."""


@dataclass(frozen=True)
class TraceOptions:
    select: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()
    order: int = 1
    quick: bool = False
    only: tuple[str, ...] = ()
    only_narrows_recording: bool = False
    """With `only` as `custom`, built-in ops go unrecorded, and with them NaNs, cuts and loops."""
    start_step: int = 1
    steps: int | None = None
    """End the program after this many traced backward passes."""
    updates: int | None = None
    """Once the program has built an optimiser, end it after one has stepped this often instead."""
    watch: bool = False
    """After the first updates, only check that the gradients are finite."""
    time_budget: float | None = None
    budget_ends_recording: bool = False
    """The budget also pays for recording, which stops when it is spent."""
    replay_timeout: float = 30.0
    deadline: float | None = None
    """By `time.thread_time`. No run of a replay begins after it."""
    repro: str | None = None
    require_verified: bool = False
    expectations: tuple[Expectation, ...] = ()
    explore: bool = False
    """Also try each custom Function at other sizes, layouts, options and branches."""
    varies_calls: bool = True
    """False to check only the calls as they are made."""
    stored_calls: str | None = None
    """The folder of the real calls that `gradlint test` has harvested."""
    may_crash: bool = False
    """The process holds no program of the user's, so native code too is tried at other sizes."""
    spares_packages: bool = True
    """Make notes of the hazards in installed packages, which their users cannot mend."""
    assumed_domains: tuple[tuple[str, Declared], ...] = ()
    """By Function, as if they were declared: `gradlint test` tries them on a mismatch."""
    is_training: bool = True
    """False for a call made only to check it, which has no loop and need not use every weight."""
    root: str | None = None
    """The file or folder whose configuration applies; by default the working directory."""

    def __post_init__(self) -> None:
        if self.order not in (1, 2):
            raise ValueError(f"order must be 1 or 2, not {self.order!r}")
        if self.start_step < 1:
            raise ValueError(f"start_step counts from 1, so it cannot be {self.start_step!r}")

    def ends_after(self, step: int) -> bool:
        return self.steps is not None and step >= self.start_step - 1 + self.steps


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None
