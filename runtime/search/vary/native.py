"""Tells whether a call runs code that checks no bounds, and that a variant could crash."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES
from types import FrameType, ModuleType
from typing import Any

import torch

from gradlint.runtime import internals
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.sites import Origin, origin_of

_KERNEL_MAKERS = frozenset("triton numba cupy ctypes _ctypes cffi taichi warp pycuda".split())
_CHECKS_BOUNDS = frozenset({"torch", "numpy", "scipy"})


def runs_native_code(call: Call, on_run: Callable[[], float]) -> bool:
    """By what its code names, and by what one forward and backward call."""
    if sys.getprofile() is not None or hasattr(call.callee.run, "extension_name"):
        return True
    if any(map(_is_native, call.objects.held() if call.objects else ())):
        return True
    spy = _Spy()
    with leaving_no_trace(call), contextlib.suppress(ReplayError):
        replay = Replay(call, None, on_run)
        sys.setprofile(spy)
        try:
            run = replay.run()
            run.vjp([torch.ones_like(output) for output in run.outputs])
        finally:
            sys.setprofile(None)
    return spy.saw_native


def _is_native(value: object) -> bool:
    if type(value) is ModuleType:
        is_compiled = str(vars(value).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
        return _package(value.__name__) in _KERNEL_MAKERS or (
            is_compiled and _is_foreign(value.__name__)
        )
    kind = type(value)
    is_cython = kind.__name__.startswith("cython") and _is_foreign(getattr(value, "__module__", ""))
    return is_cython or _package(kind.__module__) in _KERNEL_MAKERS


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_foreign(module: object) -> bool:
    package = _package(module or "builtins")
    return package not in _CHECKS_BOUNDS and package not in sys.stdlib_module_names


class _Spy:
    """A profiler. Calls into extensions are shown to no torch function mode."""

    def __init__(self) -> None:
        self.saw_native = False
        self._operator: FrameType | None = None
        """The call of a custom op that has run no Python of its author's so far."""

    def __call__(self, frame: FrameType, event: str, callee: Any) -> None:
        is_authored = origin_of(frame.f_code.co_filename) in (Origin.USER, Origin.PACKAGE)
        package = _package(frame.f_globals.get("__name__"))
        if event == "c_call" and is_authored and package not in _CHECKS_BOUNDS:
            self.saw_native |= callee.__name__ == "data_ptr" or _is_foreign(callee.__module__)
        elif event == "call" and is_authored:
            self._operator = None
            self.saw_native |= package in _KERNEL_MAKERS
        elif event == "call" and internals.calls_custom_operator(frame):
            self._operator = frame
        elif event == "return":
            self.saw_native |= frame is self._operator
