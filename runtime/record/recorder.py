"""The torch function mode that sees every call of the program."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradlint.runtime import internals
from gradlint.runtime.record import effects
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind, torch_callee
from gradlint.runtime.record.memory import Memory, Write, storage_of
from gradlint.runtime.record.recording import Recording, adopt_stale_view
from gradlint.runtime.record.scope import Scope
from gradlint.runtime.sites import SiteFinder
from gradlint.runtime.trees import tensors_in

_QUERIES = frozenset(
    """shape size dim ndim dtype device layout numel nelement stride storage_offset element_size
    requires_grad grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse is_nested is_contiguous
    is_floating_point is_complex __len__ __hash__ __repr__ __format__ _version _base output_nr
    backward untyped_storage grad= retain_grad __deepcopy__ __reduce_ex__""".split()
)


class Listener(Protocol):
    """Is told of what the recorder sees, beyond the calls that it records."""

    def call_raised(self, call: Call | None, error: Exception) -> None: ...

    def own_fault(self, error: Exception) -> None: ...


class _ThreadState(threading.local):
    scope: Scope | None = None
    """The opaque call that this thread is inside."""


class Recorder(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.memory = Memory()
        self.sites = SiteFinder()
        self.thread = _ThreadState()
        self.is_paused = False
        """Not per thread: on an accelerator, the backward of a replay runs on another one."""
        self.latest_custom: weakref.WeakValueDictionary[str, Call] = weakref.WeakValueDictionary()
        self._listener = listener
        self._callees: dict[object, Callee] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        callee = self._callees.get(func)
        if callee is None:
            callee = self._callees[func] = torch_callee(func)
        if callee.short_name in _QUERIES:
            return func(*args, **kwargs)
        return self.observe(callee, args, kwargs)

    def observe(self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run a call of the program, and record it if it adds to the graph."""
        if self.is_paused:
            return callee.run(*args, **kwargs)
        outer = self.thread.scope
        tensors: list[Tensor] = []
        recording = None
        with self.bookkeeping():
            tensors = tensors_in((args, kwargs))
            recording = self._begin(callee, args, kwargs, tensors, outer)
        if outer is None and recording is not None:
            self.thread.scope = Scope(self.memory, recording.call, recording)
        try:
            result = callee.run(*args, **kwargs)
        except Exception as error:
            if outer is None:
                with self.bookkeeping():
                    self._listener.call_raised(recording.call if recording else None, error)
            raise
        finally:
            self.thread.scope = outer
        with self.bookkeeping():
            if outer is not None:
                outer.saw_result(result, tensors)
            elif recording is not None and recording.finish(result) and callee.is_custom:
                self.latest_custom[callee.name] = recording.call
        return result

    def _begin(
        self,
        callee: Callee,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        tensors: Sequence[Tensor],
        scope: Scope | None,
    ) -> Recording | None:
        is_op = callee.kind in (Kind.BUILTIN, Kind.OPERATOR)
        written = effects.written_by(callee, args, kwargs) if is_op else []
        recording = None
        if scope is not None:
            scope.saw_arguments(tensors)
        elif self._may_make_nodes(callee, tensors):
            site = self.sites.current()
            self.adopt_stale_views(tensors)
            recording = Recording(self.memory, callee, site, args, kwargs, written)
        if callee.short_name in effects.EXPORTS:
            self.before_writing(tensors, callee.name, certain=False)
        elif callee.short_name == "data=":
            self.before_writing(tensors[:1], "an assignment to `.data`", certain=True)
        else:
            self.before_writing(written, callee.name, certain=True)
        return recording

    @staticmethod
    def _may_make_nodes(callee: Callee, tensors: Sequence[Tensor]) -> bool:
        if not torch.is_grad_enabled() or internals.transforms_active():
            return False
        # A region or a checkpoint may reach weights that are not among its arguments.
        is_closed = callee.kind in (Kind.BUILTIN, Kind.FUNCTION, Kind.OPERATOR)
        return not is_closed or any(tensor.requires_grad for tensor in tensors)

    def adopt_stale_views(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad and internals.base_of(tensor) is not None:
                adopt_stale_view(self.memory, tensor, self.sites.current)

    def before_writing(self, tensors: Sequence[Tensor], operation: str, *, certain: bool) -> None:
        for tensor in tensors:
            if (storage := storage_of(tensor)) is not None:
                self.memory.before_write(storage, self.describe_write(operation, certain=certain))

    def describe_write(self, operation: str, *, certain: bool) -> Callable[[], Write]:
        scope = self.thread.scope
        call: Call | None = scope.call if scope else None
        inside = call.callee if call and call.callee.is_custom else None
        return lambda: Write(self.sites.current(), operation, certain, inside)

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """The tracer's own work: no mode sees it, and no fault in it reaches the program."""
        try:
            with internals.unobserved():
                yield
        except Exception as error:
            # Reading a spoilt view's node raises what the program's own op is about to raise.
            if "is a view" not in str(error):
                self._listener.own_fault(error)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            with internals.without_mode(self):
                yield
        finally:
            self.is_paused = was_paused
