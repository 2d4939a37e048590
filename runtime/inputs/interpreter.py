"""Runs Triton kernels on a CPU, in Triton's interpreter, whose own failures are no findings."""

from __future__ import annotations

import collections
import dataclasses
import importlib.util
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from gradlint.findings import Severity
from gradlint.launch.import_hooks import when_imported
from gradlint.results.examination import Examination
from gradlint.results.process import Results
from gradlint.results.status import Status
from gradlint.runtime.trees import tensors_in

_FAILED = "Triton's interpreter could not run a kernel"


class InterpreterFailure(RuntimeError):
    """A launch failed that may well succeed on a GPU."""


@dataclasses.dataclass
class _Launches:
    finished: int = 0
    failure: str | None = None


_launches = _Launches()


def install(device: str) -> bool:
    """Before Triton is imported. False if its kernels will not be interpreted."""
    if importlib.util.find_spec("triton") is None:
        return False
    if device == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if os.environ.get("TRITON_INTERPRET") != "1":
        return False
    when_imported("triton.runtime.jit", _watch_launches)
    return True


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
        _launches.failure = f"{_FAILED}: {type(cause).__name__}: {detail}"
        raise InterpreterFailure(_launches.failure) from error
    _launches.finished += 1
    return result


def reviewed(examination: Examination) -> Examination:
    """Says that the interpreter ran, and withdraws the findings that its failures caused."""
    results, failure = examination.results, _launches.failure
    if _launches.finished and examination.origin:
        examination.origin += ", in Triton's interpreter"
    if failure is None:
        return examination
    kept = {key: each for key, each in results.findings.items() if _FAILED not in repr(each)}
    counts = sum(results.functions.values(), collections.Counter[Status]())
    stands = any(each.severity is not Severity.NOTE for each in kept.values())
    if not counts or (len(kept) < len(results.findings) and not stands):
        return Examination(Results(findings=kept), reason=failure)
    results.findings = kept
    return examination
