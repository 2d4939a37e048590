"""Routes to the recorder the calls that a torch function mode is never shown."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from gradlint.runtime import internals
from gradlint.runtime.patches import Patches
from gradlint.runtime.record.callee import Callee, function_callee
from gradlint.runtime.record.recorder import Recorder


def intercept_functions(patches: Patches, recorder: Recorder) -> None:
    """Catch `apply` below `Function`, so that aliases bound earlier are caught too."""
    base = internals.function_base()
    callees: dict[type, Callee] = {}

    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        original = super(base, function).apply  # type: ignore[arg-type]
        if recorder.is_paused or internals.transforms_active():
            return original(*args, **kwargs)
        if function not in callees:
            callees[function] = function_callee(function, original)
        return recorder.observe(callees[function], args, kwargs)

    def call_instance(instance: Any, *args: Any, **kwargs: Any) -> Any:
        callee = function_callee(type(instance), functools.partial(refuse_instance, instance))
        return recorder.observe(callee, args, kwargs)

    refuse_instance = torch.autograd.Function.__call__
    patches.set(base, "apply", classmethod(apply))
    patches.set(torch.autograd.Function, "__call__", call_instance)


def intercept_parameters(patches: Patches, recorder: Recorder) -> None:
    """Learn the line that makes each parameter, and whether it wraps a computed value."""
    original = torch.nn.Parameter.__new__

    @functools.wraps(original)
    def new(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        parameter = original(cls, data, requires_grad)
        if not recorder.is_paused:
            with recorder.bookkeeping():
                recorder.cutter.note_parameter(parameter, data)
        return parameter

    patches.set(torch.nn.Parameter, "__new__", staticmethod(new))


def intercept_loss_scaling(patches: Patches, on_scale: Callable[[], None]) -> None:
    original = torch.amp.GradScaler.scale

    @functools.wraps(original)
    def scale(scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            on_scale()
        return original(scaler, outputs)

    patches.set(torch.amp.GradScaler, "scale", scale)


class _EngineProxy:
    def __init__(self, engine: Any, run_backward: Callable[..., Any]) -> None:
        self._engine = engine
        self.run_backward = functools.partial(run_backward, engine.run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def intercept_engine(patches: Patches, run_backward: Callable[..., Any]) -> None:
    """`run_backward` is given the engine's own method, and then its arguments."""
    owner, name = internals.engine_slot()
    patches.set(owner, name, _EngineProxy(getattr(owner, name), run_backward))


def hide_from_fast_paths(patches: Patches, recorder: Recorder) -> None:
    """`nn.Transformer` leaves its fused kernels, and their rounding, when it sees any mode."""
    original = torch.overrides.has_torch_function

    def has_torch_function(arguments: Any) -> bool:
        if torch.compiler.is_compiling():
            return bool(original(arguments))
        with internals.without_mode(recorder):
            return bool(original(arguments))

    internals.declare_script_builtin(has_torch_function, "aten::has_torch_function")
    patches.set(torch.overrides, "has_torch_function", has_torch_function)
