"""`torch.func` transforms and TorchScript: the outermost call is recorded as one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.hooks.patches import Patches
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.recorder import Recorder


def intercept_transforms(patches: Patches, recorder: Recorder) -> None:
    def recorded(label: str, function: Callable[..., Any]) -> Callable[..., Any]:
        callee = Callee(f"torch.func.{label}", Kind.REGION, function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not recorder.is_listening():
                return function(*args, **kwargs)
            return recorder.observe(callee, args, kwargs)

        return call

    def recording_results(label: str, transform: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(transform)
        def make(*args: Any, **kwargs: Any) -> Any:
            made = transform(*args, **kwargs)
            return made if torch.compiler.is_compiling() else recorded(label, made)

        return make

    for label, (owner, name) in internals.transform_slots().items():
        patches.set(owner, name, recorded(label, getattr(owner, name)))
    # These are several transforms in a row, and the first one's result is a closure.
    for label in ("jacrev", "jacfwd", "hessian"):
        patches.set(torch.func, label, recording_results(label, getattr(torch.func, label)))


def intercept_scripts(patches: Patches, recorder: Recorder) -> None:
    for script_class in internals.script_classes():
        patches.set(script_class, "__call__", _recorded_script(recorder, script_class.__call__))


def _recorded_script(recorder: Recorder, original: Callable[..., Any]) -> Callable[..., Any]:
    def replay(script: Any, state: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        # Unoptimised, so that the replay adds nothing to the profile that decides on fusions.
        with contextlib.ExitStack() as stack, internals.unoptimised_scripts():
            for name, (holder, key, value) in internals.script_state(script).items():
                stack.callback(holder.setattr, key, value)
                holder.setattr(key, state[name])
            return original(script, *args, **kwargs)

    def run(script: Any, state: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        return original(script, *args, **kwargs)

    @internals.never_compiled
    def call(script: Any, *args: Any, **kwargs: Any) -> Any:
        if not recorder.is_listening():
            return original(script, *args, **kwargs)
        state = {name: value for name, (_, _, value) in internals.script_state(script).items()}
        callee = Callee(f"TorchScript's {script.name}", Kind.REGION, replay)
        return recorder.observe(callee, (script, state, *args), kwargs, run=run)

    return call
