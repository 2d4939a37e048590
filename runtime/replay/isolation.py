"""Keeps replays and the program apart: neither sees the other's modes, state or output."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record import cudnn
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import TORCH_NAMESPACES
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.record.random_state import CPU, NO_RANDOM_STATE, RandomState
from gradlint.runtime.record.skip_reasons import COMMUNICATES, ReplayRefused
from gradlint.runtime.replay import device_asserts, draws
from gradlint.runtime.replay.muting import muted
from gradlint.runtime.replay.threads import others_may_use

_StandIn = Callable[[Any, Any, dict[str, Any]], Any]
_stand_in = contextvars.ContextVar[_StandIn | None]("stand_in", default=None)
_SETTERS = frozenset(
    "manual_seed set_rng_state fork_rng set_default_dtype use_deterministic_algorithms".split()
)
_SHARED = (
    "it {}, which another running thread could see or use; trace a run without that thread, "
    "or give the Function state of its own"
)


@contextlib.contextmanager
def neutral_settings() -> Iterator[None]:
    """Set aside this thread's modes and hooks. Backward stays on the thread, where they are off."""
    with contextlib.ExitStack() as stack:
        for setting in (
            internals.outside_function_modes,
            internals.outside_dispatch_modes,
            internals.outside_batched_gradients,
            internals.outside_saved_tensor_hooks,
            lambda: torch.inference_mode(False),
            lambda: torch.autograd.set_multithreading_enabled(False),
            torch.no_grad,
            muted,
        ):
            stack.enter_context(setting())
        if torch.is_anomaly_enabled() and not others_may_use("torch"):
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
        yield


@contextlib.contextmanager
def leaving_no_trace(call: Call) -> Iterator[None]:
    """Undo what replays of this call do to generators and objects.

    What another thread may use cannot be changed even for a moment. Its generators get stand-ins,
    and a call that needs more is refused.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, call, "random", call.random)
        call.random = _safe_random_state(call)
        stack.callback(call.random.now().restore)
        if call.objects is not None:
            if others_may_use() and call.objects.has_changed():
                raise ReplayRefused(_SHARED.format("depends on Python objects that have changed"))
            stack.callback(call.objects.now().restore)
        yield


def _safe_random_state(call: Call) -> RandomState:
    random, names = call.random, call.objects.names if call.objects else set()
    devices = set(random.devices) if others_may_use("torch") else set()
    # Setting a CUDA generator, even back, makes cuDNN seed its dropout anew.
    if cudnn.has_dropout_state():
        devices |= set(random.devices) - {CPU}
    if devices and (setters := names & _SETTERS):
        raise ReplayRefused(_SHARED.format(f"calls `{min(setters)}`"))
    for module, field in (("random", "python"), ("numpy", "numpy")):
        if getattr(random, field) is not None and others_may_use(module):
            if "random" in names:
                raise ReplayRefused(_SHARED.format("draws from `random` or `numpy.random`"))
            random = dataclasses.replace(random, **{field: None})  # type: ignore[arg-type]
    return random.privately(devices) if devices else random


@contextlib.contextmanager
def collectives_done_by(stand_in: _StandIn) -> Iterator[None]:
    """Shows `stand_in` every operator of this thread's replays.

    It returns NotImplemented for those that it does not replace.
    """
    token = _stand_in.set(stand_in)
    try:
        yield
    finally:
        _stand_in.reset(token)


def guarding_operators(call: Call) -> contextlib.AbstractContextManager[Any]:
    """For one run: no collective is sent, no shared generator drawn from, no device assert met."""
    may_communicate = internals.is_distributed() and (
        call.callee.runs_foreign_code or call.callee.is_collective
    )
    is_on_device = any(not (each.like.is_cpu or each.like.is_meta) for each in call.snapshots)
    guard = _OperatorGuard(call.random, may_communicate, is_on_device)
    is_needed = call.random.stand_ins or may_communicate or is_on_device
    return internals.intercepting_operators(guard.run) if is_needed else contextlib.nullcontext()


def guarding_device() -> contextlib.AbstractContextManager[Any]:
    """For a first call on invented inputs, which has no record yet."""
    return internals.intercepting_operators(_OperatorGuard(NO_RANDOM_STATE, False, True).run)


@dataclasses.dataclass(frozen=True)
class _OperatorGuard:
    random: RandomState
    may_communicate: bool
    is_on_device: bool

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_custom = operator.namespace not in TORCH_NAMESPACES and internals.schema_of(operator)
        looks_inside = self.may_communicate or (self.is_on_device and is_custom)
        tensors = tensors_in((args, kwargs)) if looks_inside else []
        if any(map(internals.is_dtensor, tensors)):
            return NotImplemented  # DTensor goes first, and what it sends comes by here.
        stand_in = _stand_in.get()
        if stand_in and (result := stand_in(operator, args, kwargs)) is not NotImplemented:
            return result
        if internals.is_collective(operator):
            if internals.is_wait(operator):
                return args[0].view_as(args[0])
            raise ReplayRefused(COMMUNICATES)
        if is_custom and tensors and all(storage_of(each) is not None for each in tensors):
            # No mode would see the operators in its kernel otherwise.
            device = max((tensor.device for tensor in tensors), key=lambda device: device != CPU)
            with internals.intercepting_operators(self.run):
                return internals.run_kernel(operator, device, args, kwargs)
        if self.is_on_device:
            device_asserts.require_accepted(operator, args, kwargs)
        return draws.run_with(self.random.stand_ins, operator, args, kwargs)
