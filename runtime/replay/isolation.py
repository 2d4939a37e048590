"""Keeps replays and the program apart: neither sees the other's modes, state or output."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from gradlint.runtime import internals
from gradlint.runtime.record import cudnn
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.obstacles import COMMUNICATES, ReplayRefused
from gradlint.runtime.record.random_state import CPU, RandomState
from gradlint.runtime.replay import draws
from gradlint.runtime.replay.muting import muted
from gradlint.runtime.threads import others_may_use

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
            lambda: internals.modes(lambda on: list(filter(internals.is_default_device_mode, on))),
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


def guarding_operators(call: Call) -> contextlib.AbstractContextManager[Any]:
    """For one run: no collective is sent, and no shared generator is drawn from."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if call.random.stand_ins or (is_distributed and call.callee.runs_foreign_code):
        return internals.intercepting_operators(functools.partial(_guarded, call.random))
    return contextlib.nullcontext()


def _guarded(random: RandomState, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if internals.is_collective(operator):
        raise ReplayRefused(COMMUNICATES)
    return draws.run_with(random.stand_ins, operator, args, kwargs)
