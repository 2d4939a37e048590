"""Records a whole call as one, whatever ops it is made of."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind, function_callee, torch_callee
from gradlint.runtime.record.memory import Memory
from gradlint.runtime.record.objects import ObjectState
from gradlint.runtime.record.recording import Recording
from gradlint.runtime.sites import SiteFinder


def function_class_of(function: object) -> Any:
    """The custom Function that this is, or is the `apply` of. None for any other callable."""
    if getattr(function, "__name__", None) == "apply":
        function = getattr(function, "__self__", None)
    is_class = isinstance(function, type) and issubclass(function, torch.autograd.Function)
    return function if is_class else None


def tensors_of(result: object) -> list[Tensor]:
    """Also those in a dataclass, as which models often return their outputs."""
    if dataclasses.is_dataclass(result) and not isinstance(result, (type, dict)):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    return tensors_in(result)


def flattened(callee: Callee) -> Callee:
    """A replay finds only the tensors in tuples, lists and dicts."""
    return dataclasses.replace(
        callee, run=lambda *args, **kwargs: tensors_of(callee.run(*args, **kwargs))
    )


def callee_of(function: Callable[..., Any]) -> Callee:
    if (kind := function_class_of(function)) is not None:
        return function_callee(kind, kind.apply)
    if (operator := internals.operator_of(function)) is not None:
        return Callee(torch_callee(operator).name, Kind.OPERATOR, operator)
    named = function.func if isinstance(function, functools.partial) else function
    # Like an op's, its backward is opaque and is its author's to answer for.
    return Callee(getattr(named, "__name__", type(named).__name__), Kind.OPERATOR, function)


def record_whole(
    callee: Callee,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reached: Iterable[Tensor],
    roots: Iterable[object],
) -> Call:
    """Records a callable as one call, which has no outputs until it is run.

    Only its arguments count as differentiable. `reached` are the tensors, and `roots` the objects,
    that a replay must leave as they are.
    """
    recording = Recording(Memory(), callee, SiteFinder().current(), args, kwargs)
    for item in recording.call.inputs:
        item.differentiable = item.requires_grad
    for tensor in reached:
        recording.add_captured(tensor)
    recording.call.objects = ObjectState([*roots, *args, *kwargs.values()])
    return recording.call
