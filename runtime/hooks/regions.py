"""`torch.func` transforms and TorchScript: the outermost call is recorded as one.

A transform that batches or differentiates in reverse also gets a twin.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.compiled.pairing import Twins
from gradlint.runtime.compiled.transforms import differentiated, on_first_sample
from gradlint.runtime.compiled.twin import Twin
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.internals.trees import replace_leaves
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.replay.sandbox import with_private_copies

_Function = Callable[..., Any]


def intercept_transforms(patches: Patches, twins: Twins) -> None:
    recorder = twins.recorder

    def recorded(label: str, function: _Function, plain: _Function | None) -> _Function:
        callee = Callee(f"torch.func.{label}", Kind.REGION, function)
        is_batch = plain is on_first_sample

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            if not recorder.is_listening():
                # No mode is shown how a transform wraps its arguments.
                return function(*replace_leaves(args, Tensor, _private_copy), **kwargs)
            twin = None
            if plain is not None and (torch.is_grad_enabled() or not is_batch):
                twin = twins.run(callee, plain, args, kwargs, [plain])
            with twins.beside(twin):
                if label == "vjp":  # It returns a closure, which no replay could follow.
                    output, pull_back, *aux = function(*args, **kwargs)
                    return (output, unwatched(pull_back, twin) if twin else pull_back, *aux)
                result = recorder.observe(callee, args, kwargs)
            if label in ("vmap", "grad"):
                twins.pair(twin, result, shares_provenance=is_batch)
            if twin is not None:
                twins.note_result(twin, result)
            return result

        return call

    def unwatched(pull_back: _Function, twin: Twin) -> _Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with recorder.paused():
                gradients = pull_back(*args, **kwargs)
            if recorder.is_listening():
                twins.note_result(twin, gradients)
            return gradients

        return call

    def recording_results(label: str, transform: _Function) -> _Function:
        @functools.wraps(transform)
        def make(func: _Function, argnums: Any = 0, *args: Any, **kwargs: Any) -> Any:
            made = transform(func, argnums, *args, **kwargs)
            if torch.compiler.is_compiling():
                return made
            has_aux = kwargs.get("has_aux", False)
            plain = functools.partial(_of_arguments, func, argnums, has_aux)
            return recorded(label, made, None if label == "jacfwd" else plain)

        return make

    stack_leaf = getattr(*internals.stacked_leaf_slot())

    def stack_unseen(*args: Any, **kwargs: Any) -> Any:
        """An ensemble trains these copies in place of its members, so their `detach` is no cut."""
        with recorder.paused():
            return stack_leaf(*args, **kwargs)

    patches.set(*internals.stacked_leaf_slot(), stack_unseen)
    plain: dict[str, _Function] = {"vmap": on_first_sample, "grad": differentiated, "vjp": _of_vjp}
    for label, (owner, name) in internals.transform_slots().items():
        patches.set(owner, name, recorded(label, getattr(owner, name), plain.get(label)))
    # These are several transforms in a row, and the first one's result is a closure.
    for label in ("jacrev", "jacfwd", "hessian"):
        patches.set(torch.func, label, recording_results(label, getattr(torch.func, label)))


def _private_copy(tensor: Tensor) -> Any:
    return with_private_copies((tensor,))[0]


def _of_arguments(function: _Function, argnums: Any, has_aux: bool, *args: Any) -> Any:
    return differentiated(function, argnums, has_aux, args, {})


def _of_vjp(function: _Function, *args: Any, argnums: Any = None, has_aux: bool = False) -> Any:
    return differentiated(function, argnums, has_aux, args, {})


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
