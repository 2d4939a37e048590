"""Runs Triton kernels on a CPU, in Triton's interpreter, whose own failures are no findings.

Nor is the error of code that asks for a GPU where none is in use.
"""

from __future__ import annotations

import importlib.util
import os
import re
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from gradlint.config import ConfigError
from gradlint.core.findings import Severity
from gradlint.core.import_hooks import when_imported
from gradlint.results.examination import Examination
from gradlint.runtime.internals.trees import tensors_in

_FAILED = "Triton's interpreter could not run a kernel"
_WANTS_GPU = re.compile(
    "Torch not compiled with CUDA|No CUDA GPUs|Found no NVIDIA driver|0 active drivers"
    "|Expected a cuda device|cannot be accessed from Triton"
)


class InterpreterFailure(RuntimeError):
    """A launch failed that may well succeed on a GPU."""


_has_run = threading.Event()


def install(device: str) -> bool:
    """Before Triton is imported. False if its kernels will not be interpreted."""
    if importlib.util.find_spec("triton") is None:
        return False
    if device == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if os.environ.get("TRITON_INTERPRET") != "1":
        return False
    when_imported("triton.runtime.jit", _watch_launches)
    when_imported("triton.runtime.autotuner", _skip_tuning)
    return True


def _skip_tuning(autotuner: ModuleType) -> None:
    """Timing a kernel needs a GPU. With equal times, the first valid configuration is chosen."""
    autotuner.Autotuner.do_bench = staticmethod(lambda *_, **__: [0.0, 0.0, 0.0])


def _watch_launches(jit: ModuleType) -> None:
    """`kernel[grid]` is the one way in, also for a tuned kernel."""
    launcher_for = jit.KernelInterface.__getitem__

    def watched(kernel: Any, grid: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: _launch(launcher_for(kernel, grid), args, kwargs)

    jit.KernelInterface.__getitem__ = watched


def _launch(launcher: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        if any(each.dtype is torch.bfloat16 for each in tensors_in((args, kwargs))):
            raise NotImplementedError("it computes wrongly in bfloat16, which NumPy lacks")
        result = launcher(*args, **kwargs)
    except Exception as error:
        cause = error.__cause__ or error
        detail = str(cause).strip().partition("\n")[0][:200]
        raise InterpreterFailure(f"{_FAILED}: {detail or type(cause).__name__}") from error
    _has_run.set()
    return result


def reviewed(examine: Callable[[], Examination], device: str) -> Examination:
    """Says that the interpreter ran, and withdraws the faults that the lack of a GPU caused."""
    try:
        examination = examine()
    except ConfigError as error:
        if excuse := _excuse(str(error), device):
            return Examination(reason=excuse, needs_gpu=True)
        raise
    results = examination.results
    if _has_run.is_set() and examination.origin:
        examination.origin += ", in Triton's interpreter"
    excuses = {key: _excuse(each.message, device) for key, each in results.findings.items()}
    results.findings = {key: each for key, each in results.findings.items() if not excuses[key]}
    stands = any(each.severity is not Severity.NOTE for each in results.findings.values())
    if (excuse := next(filter(None, excuses.values()), None)) and not stands:
        return Examination(reason=excuse, needs_gpu=True)
    examination.needs_gpu = bool(_WANTS_GPU.search(examination.reason or ""))
    return examination


def _excuse(message: str, device: str) -> str | None:
    if _FAILED in message:
        return message[message.index(_FAILED) :]
    return f"it needs a GPU: {message}" if device == "cpu" and _WANTS_GPU.search(message) else None
