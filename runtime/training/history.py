"""What has happened to each gradient: who wrote it, read it, applied it and cleared it."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from gradlint.runtime.sites import Line
from gradlint.runtime.training.norms import Norms, norms_of
from gradlint.runtime.training.reductions import Terms

_PASSES_KEPT = 256
_PASSES_IN_ONE = 16


@dataclass(eq=False)
class Held:
    """A strong reference that is called as a weak one is."""

    tensor: Tensor | None

    def __call__(self) -> Tensor | None:
        return self.tensor


@dataclass(eq=False)
class OptimiserState:
    """What the trace knows of one optimiser."""

    optimiser: weakref.ref[Optimizer]
    """Call it to get the optimiser, which the tracer must not keep alive."""
    built_at: Line | None = None
    built_by: tuple[Line, ...] = ()
    """The user's lines that led to its construction, innermost first."""
    newer_than: int = 0
    """How many parameters had been made when it was built."""
    steps: int = 0
    idle_steps: int = 0
    """The steps that found no gradient, and changed no weight."""
    stepped_at: Line | None = None
    is_stepping: bool = False
    has_closure: bool = False
    found_nothing: bool = False
    thread: int = 0
    versions: list[int] = field(default_factory=list)
    """The version counters of the optimiser's tensors, when its last step began."""

    @property
    def tensors(self) -> list[Tensor]:
        groups = getattr(self.optimiser(), "param_groups", ())
        return [tensor for group in groups for tensor in group["params"]]


@dataclass(eq=False)
class Pass:
    """A backward pass that filled `.grad`."""

    number: int
    line: Line | None
    loss: object
    """Equal for passes from the same loss."""
    window: int
    """How many optimiser steps came before it."""
    terms: Terms
    """The reductions that its loss adds up."""
    stack: tuple[Line, ...]
    """The user's lines that led to it, innermost first."""
    is_scaled: bool
    """A `GradScaler` multiplied its loss."""
    leaves: list[Gradient] = field(default_factory=list)
    _norms: dict[Gradient, float | None] | None = None
    holders: int = 0
    """How many gradients still hold its share."""
    cleared_at: Line | None = None
    appliers: dict[OptimiserState, int] = field(default_factory=dict)
    """With the number of passes that had run when each first applied it."""
    is_used: bool = False
    """The program computed with one of its gradients, or a loss scaler examined them."""
    is_measured: bool = False
    """The program took the norm of one, to log it or to weigh a loss by it."""

    def norms(self) -> dict[Gradient, float | None]:
        """The norms of the leaves' gradients.

        For `after_pass`, where all rules share one reading.
        """
        if self._norms is None:
            norms = norms_of([*map(grad_of, self.leaves)])
            self._norms = dict(zip(self.leaves, norms, strict=True))
        return self._norms


@dataclass(eq=False)
class Gradient:
    """The `.grad` of one leaf."""

    leaf: Callable[[], Tensor | None]
    is_parameter: bool
    passes: list[Pass] = field(default_factory=list)
    """The backward passes that `.grad` has summed since it was last cleared."""
    applied: set[tuple[Pass, OptimiserState]] = field(default_factory=set)
    norm_after_step: float | None = None
    is_used: bool = False
    """The program has computed with it."""
    is_unscaled: bool = False
    """Since its last pass, a `GradScaler` has examined it, and undone the scale or will."""
    is_opaque: bool = False
    """The gradient is sparse or sharded, so what reads it cannot be seen."""
    was_cleared: bool = False
    clip: Clip | None = None
    """The clipping that it has had since its last pass."""
    first_weight: float | None = None
    """The leaf's norm when it first got a gradient."""
    steps: int = 0
    was_nonzero: bool = False

    @property
    def is_spent(self) -> bool:
        """Whether a step that is over has applied all of it."""
        return any(each is self.passes[-1] and not by.is_stepping for each, by in self.applied)

    def clear(self, line: Line | None) -> None:
        for each in self.passes:
            each.holders -= 1
            each.cleared_at = line or each.cleared_at
        self.was_cleared |= bool(self.passes)
        self.passes, self.applied, self.norm_after_step, self.clip = [], set(), None, None

    def add(self, source: Pass) -> None:
        if len(self.passes) >= _PASSES_IN_ONE:
            # The oldest and the newest tell all that a rule asks.
            dropped = self.passes.pop(_PASSES_IN_ONE // 2)
            dropped.is_used = True
            self.applied = {entry for entry in self.applied if entry[0] is not dropped}
        self.passes.append(source)
        source.leaves.append(self)
        source.holders += 1
        self.clip, self.is_unscaled = None, False


@dataclass(eq=False)
class Clip:
    """One call of `clip_grad_norm_` or `clip_grad_value_`."""

    line: Line | None
    bound: float
    tensors: list[Tensor]
    """What it was given."""
    is_iterator: bool
    gradients: list[Gradient]
    """The clipped gradients that backward has filled."""
    before: Norms
    after: Norms


class GradientHistory:
    def __init__(self) -> None:
        self.gradients: dict[int, Gradient] = {}
        """By the leaf's id."""
        self.passes: collections.deque[Pass] = collections.deque(maxlen=_PASSES_KEPT)
        self.optimisers: weakref.WeakKeyDictionary[Optimizer, OptimiserState] = (
            weakref.WeakKeyDictionary()
        )
        self.steps = 0
        self.loaded: set[int] = set()
        """The ids of the parameters that values were copied into, as from a state dict."""
        self.scaler: object = None
        """The program's `GradScaler`."""
        self.used_at: Line | None = None
        """The first line that has computed with a gradient since the last pass."""
        self.has_hooks = False
        """The program has asked for gradients that are in no `.grad` of a leaf."""

    def find(self, leaf: Tensor) -> Gradient | None:
        gradient = self.gradients.get(id(leaf))
        return gradient if gradient is not None and gradient.leaf() is leaf else None

    def of(self, leaf: Tensor) -> Gradient:
        if (gradient := self.find(leaf)) is None:
            # `swap_tensors` refuses a parameter with weak references.
            is_parameter = isinstance(leaf, Parameter)
            reference = Held(leaf) if is_parameter else weakref.ref(leaf)
            gradient = self.gradients[id(leaf)] = Gradient(reference, is_parameter)
        return gradient

    def forget(self, is_discarded: Callable[[Tensor], bool]) -> None:
        """Let go of the leaves that the program no longer has."""
        for key, gradient in list(self.gradients.items()):
            if (leaf := gradient.leaf()) is None or (gradient.is_parameter and is_discarded(leaf)):
                del self.gradients[key]
                gradient.leaf = Held(None)

    @property
    def backward_lines(self) -> set[Line]:
        """The user's lines that have led to a backward pass."""
        return {line for each in self.passes for line in each.stack}

    def leaves(self) -> list[Tensor]:
        return [leaf for each in self.gradients.values() if (leaf := each.leaf()) is not None]

    def held_by(self, state: OptimiserState) -> list[Gradient]:
        return [gradient for gradient in map(self.find, state.tensors) if gradient is not None]


def grad_of(gradient: Gradient) -> Tensor | None:
    leaf = gradient.leaf()
    return None if leaf is None else leaf.grad
