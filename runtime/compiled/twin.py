"""An eager run of an opaque call on stand-ins for its tensors, with a graph of its own.

The program keeps the real call's results and gradients. The twin's ops are recorded as any others,
and it gets a backward pass with the gradients that reach the real results.
"""

from __future__ import annotations

import contextlib
import functools
import io
import math
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.record import effects, ownership
from gradlint.runtime.record.autocast import Autocast
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, torch_callee
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.record.objects import ObjectState
from gradlint.runtime.record.provenance import UNOWNED_KEY
from gradlint.runtime.record.random_state import RandomState
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay.isolation import guarding_operators, leaving_no_trace
from gradlint.runtime.replay.muting import muted
from gradlint.runtime.replay.sandbox import Sandbox
from gradlint.runtime.sites import NOWHERE

_LARGEST_COPIED = 1 << 20
"""The largest constant that is copied. A larger one may be a whole data set."""
_callee_of = functools.lru_cache(maxsize=1024)(torch_callee)


class Twin:
    def __init__(self, recorder: Recorder, callee: Callee, reaches: Sequence[object]) -> None:
        """`reaches` are the arguments, and the code through which it finds other tensors."""
        self._recorder, self.callee = recorder, callee
        self._objects = ObjectState(reaches)
        held = list(self._objects.held())
        if any(map(_cannot_be_rewound, held)):
            raise ReplayRefused("it may advance an iterator")
        reached = {id(each): each for each in tensors_in(held)}
        self._devices = {each.device for each in reached.values() if not each.is_meta}
        self._reached = reached
        self._stand_ins: dict[int, Tensor] = {}
        self._shared: set[int | None] = set()
        self._origins: dict[Node, tuple[bool, bool]] = {}
        """Whether the tensor behind each stand-in is a leaf, and a parameter."""
        self.leaves: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.losses: list[Tensor] = []
        """The outputs that may be sums of loss terms."""
        self.incoming: dict[int, Tensor] = {}
        self.has_differentiated = False
        self.call: Call | None = None
        """The record of the real call."""
        # Not when first read: their nodes must be older than any call that reads them.
        for tensor in reached.values():
            if tensor.requires_grad and storage_of(tensor) is not None:
                self._stand_in(tensor)

    def run(
        self, plain: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        args, kwargs = replace_leaves((tuple(args), dict(kwargs)), Tensor, self._stand_in)
        with self._isolated():
            self.outputs = tensors_in(plain(*args, **kwargs))
        with self._recorder.bookkeeping():
            self._describe_inputs()

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """The program's modes and hooks do not see it. Generators and objects are put back."""
        with self._recorder.paused():
            random = RandomState.capture(self._devices, self._objects.generators, beyond_torch=True)
        call = Call(self.callee, NOWHERE, (), {}, [], random, Autocast({}), self._objects)
        with contextlib.ExitStack() as stack:
            with self._recorder.paused():
                stack.enter_context(leaving_no_trace(call))
                call.random.restore()
            stack.callback(self._set_grad_mode, torch.is_grad_enabled())
            with (
                internals.outside_function_modes(),
                internals.outside_dispatch_modes(),
                internals.outside_saved_tensor_hooks(),
                guarding_operators(call),
                internals.with_mode(self._recorder),
                _Private(self._stand_in, self._shared).applied(),
                muted(),
            ):
                yield

    def _set_grad_mode(self, is_enabled: bool) -> None:
        with self._recorder.paused():
            torch.set_grad_enabled(is_enabled)

    def backward(self, run: Callable[..., Any], *, keep_graph: bool) -> None:
        """`run` is the engine's `run_backward`."""
        incoming, self.incoming = self.incoming, {}
        roots = tuple(self.outputs[index] for index in incoming)
        self.losses = [root for root in roots if root.numel() == 1]
        with self._isolated():
            run(roots, tuple(incoming.values()), keep_graph, False, tuple(self.leaves), True, False)
        if not keep_graph:  # The real graph, which holds this, may live on.
            self.outputs, self.leaves, self._stand_ins, self._reached = [], [], {}, {}

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._reached:
            return tensor
        if id(tensor) not in self._stand_ins:
            with internals.unobserved(), internals.outside_transforms(), torch.enable_grad():
                self._stand_ins[id(tensor)] = self._new_stand_in(tensor)
        return self._stand_ins[id(tensor)]

    def _new_stand_in(self, tensor: Tensor) -> Tensor:
        if storage_of(tensor) is None:
            raise ReplayRefused("it reads a tensor that has no plain memory")
        provenances, copy = self._recorder.detach_tracker.provenances, tensor.detach()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if is_parameter or (not tensor.requires_grad and tensor.numel() > _LARGEST_COPIED):
            self._shared.add(internals.storage_id_of(copy))
        else:
            copy = copy.clone()
        if not tensor.requires_grad:
            provenances.mark([] if is_parameter else [copy], provenances.of(tensor))
            return copy
        self.leaves.append(copy.requires_grad_())
        alias = internals.writable_alias(copy)
        node = alias.grad_fn
        assert node is not None
        internals.metadata_of(node)[UNOWNED_KEY] = provenances.of(tensor)
        ownership.mark_as_scaffolding(node)
        self._origins[node] = (tensor.is_leaf, is_parameter)
        return alias

    def _describe_inputs(self) -> None:
        for node in ownership.walk(each.grad_fn for each in self.outputs):
            owner = ownership.owner_of(node)
            for slot, index in owner.to_inputs.items() if owner else ():
                source = node.next_functions[slot][0]
                if owner and source in self._origins and owner.call.inputs:
                    item = owner.call.inputs[index]
                    item.is_leaf, item.is_parameter = self._origins[source]


def _cannot_be_rewound(value: object) -> bool:
    """A file is an iterator too, but one that a model holds is a log."""
    kind = type(value)
    return issubclass(kind, (Iterator, queue.Queue)) and not issubclass(kind, io.IOBase)


class _Private(Sandbox):
    """Also refuses a write to the memory that the twin shares with the program."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor], shared: set[int | None]) -> None:
        super().__init__(stand_in, None, math.inf)
        self._shared = shared

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        written = effects.written_by(_callee_of(func), args, kwargs or {})
        if kwargs and kwargs.get("max_norm") is not None:
            written = tensors_in(args)
        if any(internals.storage_id_of(self.private_copy(x)) in self._shared for x in written):
            raise ReplayRefused("it writes to a parameter")
        return super().__torch_function__(func, types, args, kwargs)
