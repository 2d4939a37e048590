"""Which of the user's Functions exist, and whose backward runs, whether it is traced or not."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch.autograd.function import Function
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradlint.core.import_hooks import when_imported
from gradlint.runtime import internals
from gradlint.runtime.hooks.eager import on_custom_backward
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.reporting.unrecorded import names_behind
from gradlint.runtime.sites import Origin, origin_of
from gradlint.runtime.source.declarations import qualified_names

_OnPassed = Callable[[Callable[..., Any], Any, set[str]], None]


@dataclass
class FunctionUsage:
    in_gradcheck: set[str] = field(default_factory=set)
    elsewhere: set[str] = field(default_factory=set)
    has_trained: bool = False
    """An optimiser has taken a step."""


@contextlib.contextmanager
def watch_usage(on_passed: _OnPassed | None = None) -> Iterator[FunctionUsage]:
    """Enter it before a tracer starts, which then puts its own patches on top.

    `on_passed` gets the function and inputs of a `gradcheck` that passed, and what it ran.
    """
    usage, gradchecks = FunctionUsage(), list[set[str]]()
    gradcheck = getattr(*internals.gradcheck_slot())

    def counted_gradcheck(func: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
        gradchecks.append(ran := set[str]())
        try:
            result = gradcheck(func, inputs, *args, **kwargs)
            if on_passed is not None and len(gradchecks) == 1:
                on_passed(func, inputs, set(ran))
            return result
        finally:
            gradchecks.pop()

    def note(function: type) -> None:
        if gradchecks:
            gradchecks[-1].update(_third_party_names(function))
        if name := _own_name(function):
            (usage.in_gradcheck if gradchecks else usage.elsewhere).add(name)

    def note_step(*_: object) -> None:
        usage.has_trained = True

    with Patches() as patches:
        patches.set(*internals.gradcheck_slot(), counted_gradcheck)
        on_custom_backward(patches, lambda node: note(internals.function_of(node) or Function))
        _watch_stand_ins(patches, note)
        patches.callback(register_optimizer_step_post_hook(note_step).remove)
        yield usage


def _watch_stand_ins(patches: Patches, note: Callable[[type], None]) -> None:
    """`torch.func` and `torch.compile` run a Function's methods from nodes of their own."""
    transformed = getattr(*internals.transformed_apply_slot())

    def apply_transformed(function: type, *args: Any, **kwargs: Any) -> Any:
        note(function)
        return transformed(function, *args, **kwargs)

    def watch_dynamo(_: ModuleType) -> None:
        call_apply = getattr(*internals.traced_apply_slot())

        def compile_apply(variable: Any, *args: Any, **kwargs: Any) -> Any:
            note(variable.fn_cls)
            return call_apply(variable, *args, **kwargs)

        patches.set(*internals.traced_apply_slot(), compile_apply)

    patches.set(*internals.transformed_apply_slot(), apply_transformed)
    patches.callback(when_imported(internals.DYNAMO, watch_dynamo))


def own_functions() -> set[str]:
    """The user's Functions that have been imported, less the bases that lack a forward or a
    backward."""
    names, pending = set(), Function.__subclasses__()
    while pending:
        function = pending.pop()
        pending += function.__subclasses__()
        has_backward = (
            function.backward is not Function.backward or function.vjp is not Function.vjp
        )
        if has_backward and function.forward is not Function.forward:
            names.add(_own_name(function))
    return {name for name in names if name}


_third_party_names = functools.lru_cache(maxsize=1024)(names_behind)


@functools.lru_cache(maxsize=1024)
def _own_name(function: type[Function]) -> str | None:
    """None for a Function of torch, or of another installed package."""
    path = getattr(sys.modules.get(function.__module__), "__file__", None)
    if path is None or origin_of(path) is not Origin.USER:
        return None
    return qualified_names(Callee(function.__name__, Kind.FUNCTION, function.apply, function))[0]
