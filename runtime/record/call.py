"""The record of one call: all that is needed to run it again."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from gradlint.runtime.internals.dtypes import is_inexact
from gradlint.runtime.internals.trees import options_in, tensors_in
from gradlint.runtime.record.autocast import Autocast
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.memory import Snapshot
from gradlint.runtime.record.objects import ObjectState
from gradlint.runtime.record.provenance import NO_PROVENANCE, Provenance
from gradlint.runtime.record.random_state import NO_RANDOM_STATE, RandomState
from gradlint.runtime.sites import Line, Site

if TYPE_CHECKING:
    from gradlint.results.status import Status


@dataclass(frozen=True)
class Slot:
    """Stands for one of the call's inputs in its arguments."""

    index: int
    window: tuple[tuple[int, ...], tuple[int, ...], int] | None = None
    """Shape, strides and offset of the view that was passed, when the input is its base."""


class CallKind(NamedTuple):
    """Equal for calls with the same shapes and options. Finding it needs no record."""

    shapes: tuple[object, ...] = ()
    options: tuple[object, ...] = ()


@dataclass(eq=False)
class Input:
    snapshot: Snapshot
    requires_grad: bool
    is_leaf: bool
    is_parameter: bool
    address: tuple[object, ...] | None = None
    """How a replay knows the program's tensor, should foreign code reach it another way."""
    is_argument: bool = True
    differentiable: bool = False
    """Whether the call's nodes send it a gradient."""
    written: bool = False
    is_weight: bool = False
    """The input is a leaf, or only casts and views of leaves. Set for custom calls and
    collectives."""
    is_unbounded: bool = False
    """The caller could pass this input at any scale, and leave the others. Set for custom calls."""
    provenance: Provenance = NO_PROVENANCE
    name: str | None = None
    """The path of a parameter in its module, if it is passed among `*args`."""


@dataclass(eq=False)
class Call:
    """The graph owns its calls, so a call must never refer to a node or a tensor in the graph."""

    callee: Callee
    site: Site
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Input]
    random: RandomState
    autocast: Autocast
    objects: ObjectState | None = None
    outputs: list[Snapshot] = field(default_factory=list)
    output_positions: list[int] = field(default_factory=list)
    """Where each differentiable output is among the result's tensors and the written inputs."""
    kept_on_ctx: dict[int, str] = field(default_factory=dict)
    """The inputs that a custom Function stored as ctx attributes, with the attributes' names."""
    output_on_ctx: str | None = None
    """The ctx attribute that holds one of the outputs."""
    provenance: Provenance = NO_PROVENANCE
    cuts_of_outputs: int = 0
    """The cuts that were applied to this call's results, as bits."""
    inner_dtypes: set[torch.dtype] | None = None
    """The half precisions that a custom Function was seen to compute in."""
    hooked_at: Line | None = None
    """The line that registered a hook on one of its outputs."""
    path: set[object] = field(default_factory=set)
    """The ops that a custom forward ran, and the flags that it left on ctx."""
    number: int = field(default_factory=itertools.count().__next__)
    """Counts up in the order in which calls begin."""
    saves_through_hooks: bool = False
    """Saved-tensor hooks were in force, which may compress what its backward reads."""
    domains: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """The declared domains that each input lies in, and that its replays stay in."""
    seconds: float = 0.0
    kind: CallKind = field(default_factory=CallKind)
    """Set for the calls of a third party's Function or op."""
    skip_reason: str | None = None
    """Why the call cannot be replayed."""
    has_twin: bool = False
    """An eager run beside it has finished its backward, so its ops are checked one by one."""
    is_released: bool = False
    was_counted: bool = False
    is_entered_midway: bool = False
    """Some gradient reaches its inner nodes without passing through its outputs."""
    second_order_status: Status | None = None

    @property
    def differentiable(self) -> list[int]:
        return [index for index, item in enumerate(self.inputs) if item.differentiable]

    @property
    def snapshots(self) -> list[Snapshot]:
        return [*self.outputs, *(item.snapshot for item in self.inputs)]

    @property
    def size(self) -> int:
        """The elements of all its inputs and outputs."""
        return sum(snapshot.like.numel() for snapshot in self.snapshots)

    @functools.cached_property
    def signature(self) -> tuple[object, ...]:
        """Equal for calls from the same line with the same shapes and options."""
        shapes = tuple(
            (item.snapshot.like.shape, item.snapshot.like.dtype, item.differentiable)
            for item in self.inputs
            if item.is_argument
        )
        options = tuple(map(_coarse, self.options))
        return (self.callee.name, self.site.line, self.site.inner, shapes, options)

    @functools.cached_property
    def options(self) -> tuple[object, ...]:
        """The arguments that are plain values. An index is a position, and no option."""
        is_indexing = self.callee.short_name in ("__getitem__", "__setitem__", "select", "narrow")
        return () if is_indexing else tuple(options_in((self.args, self.kwargs)))

    @property
    def dtype(self) -> torch.dtype:
        """The real dtype of the first input that gets a gradient."""
        likes = [item.snapshot.like for item in self.inputs if item.differentiable]
        return likes[0].dtype.to_real() if likes else torch.get_default_dtype()

    @property
    def coarsest_dtype(self) -> torch.dtype:
        """The least precise dtype that the call computed in."""
        tensors = [item.snapshot.like for item in self.inputs] + [o.like for o in self.outputs]
        dtypes = [t.dtype.to_real() for t in tensors if is_inexact(t)]
        dtypes += [dtype for dtype in self.autocast.dtypes.values() if dtype is not None]
        dtypes += self.inner_dtypes or ()
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    def input_name(self, index: int) -> str:
        if index < len(self.inputs) and (path := self.inputs[index].name):
            return path
        named = [(self.callee.name_at(position), value) for position, value in enumerate(self.args)]
        for name, value in [*named, *self.kwargs.items()]:
            if isinstance(value, Slot) and value.index == index:
                return name
            for position, item in enumerate(value if isinstance(value, (list, tuple)) else ()):
                if isinstance(item, Slot) and item.index == index:
                    return f"{name}[{position}]"
        return f"tensor {index}"

    def argument(self, name: str, default: Any = None) -> Any:
        given = dict(zip(self.callee.parameter_names, self.args, strict=False)) | self.kwargs
        return given.get(name, default)

    def drop_values(self) -> None:
        """Keep only shapes, and the vectors, which may be the terms of a loss."""

        def dropped(snapshot: Snapshot) -> Snapshot:
            return snapshot.without_values() if snapshot.like.dim() > 1 else snapshot

        self.outputs = list(map(dropped, self.outputs))
        for item in self.inputs:
            item.snapshot = dropped(item.snapshot)

    def release(self) -> None:
        """Drop the tensors: the graph may live on long after the check."""
        _ = self.signature
        self.random, self.is_released = NO_RANDOM_STATE, True
        self.args, self.kwargs, self.inputs, self.outputs, self.objects = (), {}, [], [], None
        self.skip_reason = (
            "an earlier backward pass freed its graph; pass `retain_graph=True` to that one"
        )


def _coarse(option: object) -> object:
    """A rate that follows a schedule does not make every step's call a new one."""
    return (option > 0, option == 0, option == 1) if isinstance(option, float) else option


def kind_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallKind:
    tensors = [each for each in tensors_in((args, kwargs)) if not each.is_nested]
    shapes = tuple((tuple(map(str, t.shape)), t.dtype, t.requires_grad) for t in tensors)
    return CallKind(shapes, tuple(options_in((args, kwargs))))
