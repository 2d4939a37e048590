"""Looks inside a region for the custom Functions that it applies.

A region may stop gradients on purpose, so that it differs from finite differences proves nothing.
That one of its Functions does, alone, is proof.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import replace_leaves
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.recording import record_alone
from gradlint.runtime.replay.replay import Replay, ReplayError

_Application = tuple[Any, tuple[Any, ...]]
_listeners: list[list[_Application]] = []


def note_application(function: type, args: Sequence[Any]) -> None:
    """Told of every `apply` while the recorder is paused."""
    if _listeners and not internals.is_generated_by_transform(function):
        with internals.unobserved(), internals.outside_transforms():
            _listeners[-1].append((function, replace_leaves(tuple(args), Tensor, _one_sample)))


def _one_sample(tensor: Tensor) -> Tensor:
    plain = internals.unwrapped(tensor)
    copy = plain.detach().clone()
    copy.requires_grad = tensor.requires_grad or plain.requires_grad
    return copy


def functions_inside(replay: Replay) -> Iterator[Call]:
    """A fresh call of each Function that the region applies, on the values that it gives it."""
    applications: list[_Application] = []
    _listeners.append(applications)
    try:
        with contextlib.suppress(ReplayError):
            replay.run()
    finally:
        _listeners.pop()
    seen = set()
    for function, args in applications:
        source = _source_of(function)
        if source in seen or source.__module__.startswith("torch."):
            continue
        seen.add(source)
        callee = Callee(source.__name__, Kind.FUNCTION, internals.apply_of(function), source)
        call = None
        with contextlib.suppress(Exception):
            call = record_alone(callee, args)
        if call is not None:
            yield call


def _source_of(function: type) -> type:
    """The user's class behind the stand-in that dynamo traced from it."""
    lines = internals.traced_lines(function)
    candidates = torch.autograd.Function.__subclasses__() if lines else []
    for candidate in candidates:
        candidates += candidate.__subclasses__()
        codes = [
            getattr(getattr(candidate, name), "__code__", None) for name in ("forward", "backward")
        ]
        if any(
            (code.co_filename, n) in lines for code in codes if code for *_, n in code.co_lines()
        ):
            return candidate
    return function
