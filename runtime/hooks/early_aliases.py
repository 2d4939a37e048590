"""Catches `square = Square.apply`, bound before the trace began, on torch 2.14 and later.

Such an alias is the C method itself, so no override of `apply` sees it. But it makes a ctx and then
looks up forward, which is the moment to step in, for that one call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradlint.runtime import internals
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.recorder import Recorder


def intercept_early_aliases(
    patches: Patches, recorder: Recorder, callee_of: Callable[[type], Callee]
) -> None:
    @internals.never_compiled
    def on_new_context(context: Any) -> None:
        compiler = internals.set_compiler(None)
        # A call that came through the override is inside the recorder's scope by now.
        is_unseen = compiler is None and not recorder.is_paused and recorder.thread.scope is None
        if is_unseen and torch.is_grad_enabled() and not internals.transforms_active():
            _observe_next_forward(recorder, context, callee_of)
        internals.set_compiler(compiler)

    patches.set(internals.context_class(), "__init__", on_new_context)


def _observe_next_forward(
    recorder: Recorder, context: Any, callee_of: Callable[[type], Callee]
) -> None:
    function: Any = internals.function_of(context)
    original, once = function.forward, Patches()

    def forward(*args: Any, **kwargs: Any) -> Any:
        once.close()

        def run(*_: Any, **__: Any) -> Any:
            with torch.no_grad():
                return original(*args, **kwargs)

        inputs = args[1:] if args and args[0] is context else args
        with torch.enable_grad():
            return recorder.observe(callee_of(function), inputs, kwargs, run, node=context)

    once.set(function, "forward", staticmethod(forward))
