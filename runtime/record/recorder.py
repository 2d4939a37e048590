"""The torch function mode that sees every call of the program."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record import effects, ownership
from gradlint.runtime.record.call import Call, CallKind, kind_of
from gradlint.runtime.record.callee import Callee, Kind, torch_callee
from gradlint.runtime.record.detach_tracker import DetachTracker
from gradlint.runtime.record.detour_follower import DetourFollower, FinishedOp
from gradlint.runtime.record.memory import DATA_ASSIGNMENT, Memory, StorageWrite, storage_of
from gradlint.runtime.record.naming import name_parameters
from gradlint.runtime.record.provenance import Provenance
from gradlint.runtime.record.recording import Recording, adopt_stale_view
from gradlint.runtime.record.scope import OpaqueCall
from gradlint.runtime.record.stack import sampling_distribution
from gradlint.runtime.sites import SiteFinder, hide_own_frames

_QUERIES = frozenset(
    """shape size dim ndim dtype device layout numel nelement stride storage_offset element_size
    requires_grad grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse is_nested is_contiguous
    is_floating_point is_complex __len__ __hash__ __repr__ __format__ _version _base output_nr
    backward untyped_storage __bool__ grad= retain_grad __deepcopy__ __reduce_ex__""".split()
)


def is_capturing() -> bool:
    """During the capture of a CUDA graph, nothing may be read from the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_shell(tensor: Tensor) -> bool:
    """Whether a subclass only wraps a tensor that it keeps, and runs each op on that one."""
    handler = next(each for each in type(tensor).__mro__ if "__torch_function__" in vars(each))
    if handler in (Tensor, Parameter):
        return False
    kept = [each for each in vars(tensor).values() if type(each) in (Tensor, Parameter)]
    with internals.unobserved():
        storage = storage_of(tensor)
        return storage is not None and any(storage_of(each) is storage for each in kept)


class Listener(Protocol):
    """Is told of what the recorder sees, beyond the calls that it records."""

    def call_raised(self, call: Call | None, error: Exception) -> None: ...

    def writes_inside(
        self, call: Call | None, op: Callee, written: Tensor, tensors: Sequence[Tensor]
    ) -> Callable[[], None] | None:
        """Returns what is to be called once the write is done."""

    def saw_op(self, op: Callee, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None: ...

    def will_apply(self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Told of a custom Function or op wherever it runs, under a transform too."""

    def assigns_grad(self, leaf: Tensor, value: object) -> None: ...

    def reason_to_pass_over(self, callee: Callee, kind: Callable[[], CallKind]) -> str | None:
        """None if a narrow trace is to record this custom call."""

    def internal_error(self, error: Exception) -> None: ...


class _Sighting(NamedTuple):
    """What is known of a call before it runs."""

    tensors: list[Tensor]
    written: list[Tensor]
    read: list[Provenance]
    recording: Recording | None
    detour: Recording | None = None
    """The record of an op outside the graph, on a value that was cut from it."""


class _ThreadState(threading.local):
    entered: OpaqueCall | None = None
    is_recomputing = False
    """Inside the backward of a reentrant checkpoint, whose ops are recorded."""
    is_paused = False
    is_awake = False
    """The mode has been turned on."""
    postponed: Callable[[], None] | None = None

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    @property
    def scope(self) -> OpaqueCall | None:
        """The opaque call that this thread is inside. A backward pass is one, on whichever of the
        engine's threads its hooks run."""
        if self.entered is None and not self.is_recomputing and internals.in_backward():
            return OpaqueCall(self._memory, None, None)
        return self.entered


class Recorder(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.memory = Memory()
        self.sites = SiteFinder()
        self.detach_tracker = DetachTracker(self.sites)
        self.follower = DetourFollower(self.detach_tracker, self.sites, self.memory.snapshot)
        self.thread = _ThreadState(self.memory)
        self.is_off = False
        """Before the first traced step, and after the trace."""
        self.custom_only = False
        """Only custom calls are recorded. Of other ops, it notes what they do to those records."""
        self.seconds = 0.0
        """Spent on bookkeeping, outside the reviews."""
        self.lock = threading.RLock()
        """Held while the records that all threads share are read or changed."""
        self.latest_custom: weakref.WeakValueDictionary[str, Call] = weakref.WeakValueDictionary()
        self._listener = listener
        self._callees: dict[object, Callee] = {}

    @property
    def is_paused(self) -> bool:
        return self.is_off or self.thread.is_paused

    def wake(self) -> None:
        """Turn the mode on, beneath those that the program has entered and will leave."""
        thread = self.thread
        if thread.is_awake or self.is_paused or thread.scope or internals.is_being_traced():
            return
        thread.is_awake = True

        def with_recorder(stack: list[Any]) -> list[Any]:
            at = sum(map(internals.must_lie_lowest, stack))
            return stack if self in stack else [*stack[:at], self, *stack[at:]]

        internals.swap_modes(with_recorder)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        try:
            return self._handle(func, types, args, kwargs or {})
        except BaseException as error:
            hide_own_frames(error)
            raise

    def _handle(
        self, func: Any, types: Sequence[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if self.is_paused:
            return func(*args, **kwargs)
        callee = self._callees.get(func)
        if callee is None:
            callee = self._callees[func] = torch_callee(func)
        if self.custom_only:
            if callee.short_name in _QUERIES or func is torch.autograd.grad:
                return func(*args, **kwargs)
            is_inside = self.thread.entered is not None and self.thread.entered.call is not None
            if is_inside or callee.leads_to_custom:
                return self.observe(callee, args, kwargs)
            if self.memory.has_snapshots:
                self._guard_records(callee, args, kwargs)
            return func(*args, **kwargs)
        if func is torch.autograd.grad:
            return self._take_gradients(args, kwargs)
        if callee.short_name == "grad=":
            # Another thread's review must not read the old gradient while it is being freed.
            with self.lock:
                with self.bookkeeping():
                    self._listener.assigns_grad(*args)
                return func(*args)
        if callee.short_name == "retain_grad":
            self._listener.saw_op(callee, (), ())
        if callee.short_name in _QUERIES:
            return func(*args, **kwargs)
        if callee.short_name == internals.GRAD_MODE_SWITCH:
            if self.thread.scope is None and torch.is_grad_enabled():
                with self.bookkeeping():
                    self.detach_tracker.disabled_at = self.sites.switching_line()
                    self.detach_tracker.note_sampling(sampling_distribution())
            return func(*args, **kwargs)
        if any(each is not Tensor for each in types) and any(
            map(_is_shell, tensors_in((args, kwargs)))
        ):
            return (
                NotImplemented  # The subclass goes first, and its call on the contents comes here.
            )
        return self.observe(callee, args, kwargs)

    def _guard_records(
        self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.finish_postponed()
        written = effects.written_by(callee, args, kwargs)
        if written or callee.short_name in effects.EXPORTS or callee.short_name == "data=":
            with self.bookkeeping():
                self._before_effects(callee, tensors_in((args, kwargs)), written)
        elif torch.is_grad_enabled() and not internals.transforms_active():
            with internals.unobserved():
                for tensor in tensors_in(args):
                    self.memory.note_read(tensor)

    def _take_gradients(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        gradients = torch.autograd.grad(*args, **kwargs)
        if self.thread.scope is None and not kwargs.get("create_graph"):
            with self.bookkeeping():
                self.detach_tracker.note_gradients(tensors_in(args[:1]), tensors_in(gradients))
        return gradients

    def is_listening(self) -> bool:
        """False in a narrow trace, in a replay, inside another call, and inside compiled code."""
        is_idle = self.is_paused or self.custom_only
        return not is_idle and self.thread.scope is None and internals.has_active_mode()

    def observe(
        self,
        callee: Callee,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run: Callable[..., Any] | None = None,
        node: Node | None = None,
    ) -> Any:
        """Run a call of the program, and record it if it adds to the graph.

        `run` does the real call, where that differs from a replay. `node` is given when `run` is
        only a Function's forward, whose results get that node after it has returned.
        """
        run = run or callee.run
        if self.is_paused or internals.is_being_traced() or is_capturing():
            return run(*args, **kwargs)
        self.announce(callee, args, kwargs)
        if (scope := self.thread.scope) is not None:
            if self.custom_only and scope.call is None and not self.memory.has_snapshots:
                return run(*args, **kwargs)
            return self._observe_inside(scope, callee, args, kwargs, run)
        self.finish_postponed()
        if self.custom_only:
            if (reason := self._reason_to_pass_over(callee, args, kwargs)) is not None:
                return self._pass_over(lambda: run(*args, **kwargs), reason, node)
            self.wake()
        sighting = None
        with self.bookkeeping():
            sighting = self._begin(callee, args, kwargs)
        recording = sighting.recording if sighting else None
        call = recording.call if recording else None
        scope = self.thread.entered = OpaqueCall(self.memory, call, recording)
        try:
            try:
                result = run(*args, **kwargs)
            except torch.OutOfMemoryError:
                if not self._make_room_to_repeat(callee, sighting):
                    raise
                result = run(*args, **kwargs)
        except Exception as error:
            with self.bookkeeping():
                self._listener.call_raised(call, error)
            raise
        finally:
            self.thread.entered = None
        if sighting is not None:
            self.thread.postponed = functools.partial(
                self._finish, callee, args, kwargs, sighting, scope, result
            )
            if node is not None and recording is not None:
                recording.first_node = internals.sequence_number(node)
            else:
                self.finish_postponed()
        return result

    def _make_room_to_repeat(self, callee: Callee, seen: _Sighting | None) -> bool:
        """For an op that wanted more at once than the tracer had left free."""
        has_freed = False
        if callee.kind is Kind.BUILTIN and seen is not None and not seen.written:
            with self.bookkeeping():
                has_freed = self.memory.vacate()
                if has_freed and seen.recording is not None:
                    seen.recording.call.random.restore()
        return has_freed

    def _reason_to_pass_over(
        self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> str | None:
        with internals.unobserved():
            if not callee.leads_to_custom:
                return ""
            if not self._may_make_nodes(callee, tensors_in((args, kwargs))):
                return ""
            if not callee.is_custom:
                return None
            return self._listener.reason_to_pass_over(callee, lambda: kind_of(args, kwargs))

    def _pass_over(self, run: Callable[[], Any], reason: str, node: Node | None) -> Any:
        self.thread.entered = OpaqueCall(self.memory, None, None)
        first_node = internals.next_sequence_number()
        try:
            result = run()
        finally:
            self.thread.entered = None
        with internals.unobserved():
            for made in [node] if node else [tensor.grad_fn for tensor in tensors_in(result)]:
                if reason and made and (made is node or ownership.is_new(made, first_node)):
                    ownership.mark_as_passed_over(made, reason)
        return result

    def announce(self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if callee.is_custom and not (internals.is_being_traced() or is_capturing()):
            self._listener.will_apply(callee, args, kwargs)

    def finish_postponed(self) -> None:
        """Complete the last call's record, before anything else can use or change its results."""
        finish, self.thread.postponed = self.thread.postponed, None
        if finish is not None:
            with self.bookkeeping():
                finish()

    def _observe_inside(
        self,
        scope: OpaqueCall,
        callee: Callee,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run: Callable[..., Any],
    ) -> Any:
        tensors: list[Tensor] = []
        after_write = None
        with self.bookkeeping():
            tensors = tensors_in((args, kwargs))
            scope.saw_call(callee, tensors)
            written = effects.written_by(callee, args, kwargs)
            self._before_effects(callee, tensors, written)
            if not self.custom_only:
                self._listener.saw_op(callee, tensors, written)
            if written and not self.custom_only:
                after_write = self._listener.writes_inside(scope.call, callee, written[0], tensors)
        result = run(*args, **kwargs)
        with self.bookkeeping():
            scope.saw_result(result, tensors)
            if after_write is not None:
                after_write()
        return result

    def _begin(self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Sighting:
        tensors = tensors_in((args, kwargs))
        written = effects.written_by(callee, args, kwargs)
        if self.custom_only:
            recorded = self._record(callee, args, kwargs, written)
            self._before_effects(callee, tensors, written)
            return _Sighting(tensors, written, [], recorded)
        self._listener.saw_op(callee, tensors, written)
        self.follower.before(tensors)
        recording = detour = None
        if kwargs.get("max_norm") is not None and callee.short_name.startswith("embedding"):
            # It renormalises the weight first, so its own record must show the result.
            self.before_writing(tensors[1:2], f"{callee.name}(max_norm=...)", certain=True)
        if self._may_make_nodes(callee, tensors):
            self.adopt_stale_views(tensors)
            recording = self._record(callee, args, kwargs, written)
            for tensor, item in zip(recording.tensors, recording.call.inputs, strict=True):
                item.provenance = self.detach_tracker.provenances.of(tensor)
        elif self.follower.wants_record(callee, tensors):
            detour = self._record(callee, args, kwargs, written)
        self._before_effects(callee, tensors, written)
        # A write to a view makes its base the result, so the base's provenance must go on.
        bases = [base for base in map(internals.base_of, written) if base is not None]
        if callee.kind is Kind.FUNCTION:
            read = self.detach_tracker.of_function_arguments(callee, [*args, *kwargs.values()])
        else:
            read = self.detach_tracker.before(callee, tensors) + list(
                map(self.detach_tracker.provenances.of, bases)
            )
        return _Sighting(tensors, written, read, recording, detour)

    def _record(
        self,
        callee: Callee,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        written: Sequence[Tensor],
    ) -> Recording:
        recording = Recording(self.memory, callee, self.sites.current(), args, kwargs, written)
        if callee.is_third_party:
            recording.call.kind = kind_of(args, kwargs)
            name_parameters(recording, self.sites.models)
        return recording

    def _finish(
        self,
        callee: Callee,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        seen: _Sighting,
        scope: OpaqueCall,
        result: object,
    ) -> None:
        call = seen.recording.finish(result) if seen.recording else None
        if call is not None and callee.is_custom:
            self.latest_custom[callee.name] = call
        if self.custom_only:
            return
        passed = set(map(id, seen.tensors)) if scope.parameters else set()
        captured = [each for key, each in scope.parameters.items() if key not in passed]
        if seen.recording is not None and callee.kind is Kind.REGION:
            captured += [each for each in seen.recording.tensors if each.requires_grad]
        results = [*tensors_in(result), *seen.written]
        self.detach_tracker.note_update(callee, seen.tensors, seen.written)
        self.detach_tracker.after(callee, kwargs, seen.tensors, seen.read, results, call, captured)
        if call is not None and seen.recording is not None:
            self.follower.detours.enter(call, seen.recording.tensors)
        else:
            op = FinishedOp(callee, args, kwargs, seen.tensors, seen.written, result)
            self.follower.after(op, seen.detour)

    def _before_effects(
        self, callee: Callee, tensors: Sequence[Tensor], written: Sequence[Tensor]
    ) -> None:
        if callee.short_name in effects.EXPORTS:
            self.before_writing(tensors, callee.name, certain=False)
        elif callee.short_name == "data=":
            self.before_writing(tensors[:1], DATA_ASSIGNMENT, certain=True)
        else:
            self.before_writing(written, callee.name, certain=True)

    @staticmethod
    def _may_make_nodes(callee: Callee, tensors: Sequence[Tensor]) -> bool:
        if not torch.is_grad_enabled() or internals.transforms_active():
            return False
        # A region or a checkpoint may reach weights that are not among its arguments.
        is_closed = callee.kind in (Kind.BUILTIN, Kind.FUNCTION, Kind.OPERATOR)
        return not is_closed or any(tensor.requires_grad for tensor in tensors)

    def adopt_stale_views(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            base = internals.base_of(tensor) if tensor.requires_grad else None
            if base is not None and (
                call := adopt_stale_view(self.memory, tensor, self.sites.current)
            ):
                call.provenance = self.detach_tracker.provenances.of(base)

    def before_writing(self, tensors: Sequence[Tensor], operation: str, *, certain: bool) -> None:
        for tensor in tensors:
            if (storage := storage_of(internals.local_part(tensor))) is not None:
                self.memory.before_write(storage, self.describe_write(operation, certain=certain))

    def describe_write(self, operation: str, *, certain: bool) -> Callable[[], StorageWrite]:
        scope = self.thread.scope
        call: Call | None = scope.call if scope else None
        inside = call.callee if call and call.callee.is_custom else None
        return lambda: StorageWrite(self.sites.current(), operation, certain, inside)

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """The tracer's own work: no mode sees it, and no fault in it reaches the program."""
        started = time.perf_counter()
        try:
            with (
                self.lock,
                internals.unobserved(),
                internals.outside_transforms(),
                internals.outside_dispatch_modes(),
            ):
                yield
        except Exception as error:
            # Reading a spoilt view's node raises what the program's own op is about to raise.
            if not any(words in str(error) for words in ("is a view", "A view was created")):
                self._listener.internal_error(error)
        if not self.thread.is_paused:
            self.seconds += time.perf_counter() - started

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.thread.is_paused = self.thread.is_paused, True
        try:
            with internals.without_mode(self):
                yield
        finally:
            self.thread.is_paused = was_paused
