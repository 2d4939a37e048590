"""Eager code: custom Functions, the engine, parameters and storages."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from gradlint.runtime import internals
from gradlint.runtime.hooks.early_aliases import intercept_early_aliases
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.record.callee import Callee, function_callee
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.replay import interior
from gradlint.runtime.replay.sandbox import with_private_copies
from gradlint.runtime.sites import hide_own_frames


def intercept_functions(patches: Patches, recorder: Recorder) -> None:
    # Bounded, because some programs make a new class for every call.
    @functools.lru_cache(maxsize=1024)
    def callee_of(function: type) -> Callee:
        return function_callee(function, internals.native_apply(function))

    @internals.never_compiled
    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        original = internals.native_apply(function)
        compiler = internals.set_compiler(None)
        try:
            args = with_private_copies(args)
            if recorder.is_paused:
                interior.note_application(function, args)
            if internals.transforms_active():
                return original(*args, **kwargs)
            run = original if compiler is None else functools.partial(_compiled, compiler, original)
            return recorder.observe(callee_of(function), args, kwargs, run)
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            internals.set_compiler(compiler)

    def apply_transformed(function: type, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_paused:
            interior.note_application(function, args)
        else:
            recorder.announce(callee_of(function), args, kwargs)
        return transformed(function, *args, **kwargs)

    def call_instance(instance: Any, *args: Any, **kwargs: Any) -> Any:
        callee = function_callee(type(instance), functools.partial(refuse_instance, instance))
        return recorder.observe(callee, args, kwargs)

    transformed = getattr(*internals.transformed_apply_slot())
    patches.set(*internals.transformed_apply_slot(), apply_transformed)
    refuse_instance = torch.autograd.Function.__call__
    patches.set(*internals.apply_slot(), classmethod(apply))
    patches.set(torch.autograd.Function, "__call__", call_instance)
    if internals.is_apply_native():
        intercept_early_aliases(patches, recorder, callee_of)


@internals.never_compiled
def _compiled(compiler: object, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the program's code with dynamo on, as it would be without the tracer in between."""
    internals.set_compiler(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        internals.set_compiler(None)


def on_custom_backward(patches: Patches, note: Callable[[Any], None]) -> None:
    """`note` is given each node of a custom Function or op, before its backward runs."""

    def noting(backward: Callable[..., Any]) -> Callable[..., Any]:
        @internals.never_compiled
        def run(node: Any, *args: Any) -> Any:
            note(node)
            return backward(node, *args)

        return run

    for slot in internals.backward_slots():
        patches.set(*slot, noting(getattr(*slot)))


def intercept_storage_resizing(patches: Patches, recorder: Recorder) -> None:
    """FSDP frees the gathered weights after forward, and again after backward."""
    original = torch.UntypedStorage.resize_

    @internals.never_compiled
    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if not recorder.is_paused and size < storage.nbytes():
            with recorder.bookkeeping():
                recorder.memory.before_write(
                    storage, recorder.describe_write("resize_", certain=False)
                )
        return original(storage, size)

    patches.set(torch.UntypedStorage, "resize_", resize_)


def leave_gradcheck_alone(patches: Patches, recorder: Recorder) -> None:
    """Stops recording inside `gradcheck`, whose backward passes are not training, and some of which
    are wrong on purpose."""
    original = getattr(*internals.gradcheck_slot())

    def unrecorded(*args: Any, **kwargs: Any) -> Any:
        with recorder.paused():
            return original(*args, **kwargs)

    patches.set(*internals.gradcheck_slot(), unrecorded)


def intercept_parameters(patches: Patches, recorder: Recorder) -> None:
    """Learn the line that makes each parameter, and whether it wraps a computed value."""
    original = torch.nn.Parameter.__new__

    @functools.wraps(original)
    def new(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        parameter = original(cls, data, requires_grad)
        if not (recorder.is_paused or recorder.custom_only or torch.compiler.is_compiling()):
            with recorder.bookkeeping():
                recorder.detach_tracker.note_parameter(parameter, data)
                # Loaders and copies make theirs outside the layer's own constructor.
                is_new = sys._getframe(1).f_code.co_name == "__init__" and not parameter.is_meta
                fresh = recorder.detach_tracker.provenances.initialised
                (fresh.add if is_new else fresh.discard)(id(parameter))
        return parameter

    patches.set(torch.nn.Parameter, "__new__", staticmethod(new))


def intercept_loss_scaling(patches: Patches, on_scale: Callable[[object], None]) -> None:
    original = torch.amp.GradScaler.scale

    @functools.wraps(original)
    def scale(scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            on_scale(scaler)
        return original(scaler, outputs)

    patches.set(torch.amp.GradScaler, "scale", scale)


def hide_from_fast_paths(patches: Patches, recorder: Recorder) -> None:
    """`nn.Transformer` leaves its fused kernels, and their rounding, when it sees any mode."""
    original = torch.overrides.has_torch_function

    def has_torch_function(arguments: Any) -> bool:
        if torch.compiler.is_compiling():
            return bool(original(arguments))
        with internals.without_mode(recorder):
            return bool(original(arguments))

    def take_back() -> None:
        """From the modules that imported it by name while it stood in."""
        for module in list(sys.modules.values()):
            if (
                type(module) is ModuleType
                and vars(module).get("has_torch_function") is has_torch_function
            ):
                vars(module)["has_torch_function"] = original

    patches.enter_context(
        internals.as_script_builtin(has_torch_function, "aten::has_torch_function")
    )
    patches.callback(take_back)
    patches.set(torch.overrides, "has_torch_function", has_torch_function)


def intercept_threads(patches: Patches, recorder: Recorder) -> None:
    """Each thread has a stack of modes of its own, which starts empty."""
    start = threading.Thread.start

    @functools.wraps(start)
    def start_recorded(thread: threading.Thread) -> None:
        if "run" not in vars(thread) and thread.ident is None:
            vars(thread)["run"] = functools.partial(run_recorded, thread)
        recorder.wake()  # This thread may write to what that one records.
        start(thread)

    def run_recorded(thread: threading.Thread) -> None:
        del vars(thread)["run"]
        try:
            with internals.with_mode(recorder):
                thread.run()
        except BaseException as error:
            hide_own_frames(error)
            raise

    patches.set(threading.Thread, "start", start_recorded)
