"""Traces one call, forward and backward, and leaves its caller's state as it was."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.findings import Severity
from gradlint.launch.monitor import Monitor
from gradlint.launch.options import TraceOptions
from gradlint.results.process import Results
from gradlint.results.status import Status
from gradlint.runtime import internals
from gradlint.runtime.record import ownership
from gradlint.runtime.record.autocast import Autocast
from gradlint.runtime.replay.isolation import neutral_settings
from gradlint.runtime.replay.keeping import Keeper, gradients_set_aside
from gradlint.runtime.replay.layout import laid_out
from gradlint.runtime.session.graph_summary import place_of_unowned
from gradlint.runtime.session.tracer import Tracer
from gradlint.runtime.sites import IS_OWN_ERROR, summarise
from gradlint.runtime.trees import replace_leaves, tensors_in


def trace_call(
    function: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    options: TraceOptions,
    monitor: Monitor | None = None,
) -> Results:
    """`function` is a Function class, a callable or a module. Only its forward's errors escape."""
    args = tuple(args) if isinstance(args, (tuple, list)) else (args,)
    kwargs, results = dict(kwargs or {}), Results()
    is_class = isinstance(function, type) and issubclass(function, torch.autograd.Function)
    tracer = Tracer(dataclasses.replace(options, is_training=False), results, monitor or Monitor())
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        keeper = Keeper([function, *args, *kwargs.values()])
        stack.callback(keeper.restore)
        stack.enter_context(gradients_set_aside(keeper.tensors))
        args, kwargs = _private((args, kwargs))
        tracer.start()
        stack.callback(tracer.stop)
        result = (function.apply if is_class else function)(*args, **kwargs)  # type: ignore[attr-defined]
        _backward([each for each in tensors_in(result) if each.requires_grad], results)
    return results


def _private(arguments: Any) -> Any:
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = _copy_of(tensor)
        return copies[id(tensor)]

    with neutral_settings():
        return replace_leaves(arguments, Tensor, copy)


def _copy_of(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor or not internals.is_ordinary(tensor):
        return tensor
    copy = laid_out(tensor.detach(), tensor.detach(), with_context=True)
    copy.requires_grad_(tensor.requires_grad)
    if tensor.requires_grad and tensor.layout == torch.strided:
        with torch.enable_grad():
            copy = internals.writable_alias(copy)
        assert copy.grad_fn is not None
        ownership.mark_as_scaffolding(copy.grad_fn)
    vars(copy).update(vars(tensor))
    return copy


def _backward(outputs: Sequence[Tensor], results: Results) -> None:
    if not outputs:
        return
    with neutral_settings():
        generator = torch.Generator().manual_seed(0)
        incoming = [_random_like(output, generator) for output in outputs]
    nodes = ownership.walk(output.grad_fn for output in outputs)
    leaves = [internals.accumulated_leaf(node) for node in nodes if internals.is_accumulator(node)]
    autocast = Autocast.capture({output.device for output in outputs})
    try:
        with gradients_set_aside(leaves), autocast.applied(enabled=False):
            torch.autograd.backward(outputs, incoming, retain_graph=True)
    except Exception as error:
        if hasattr(error, IS_OWN_ERROR):
            raise
        if all(finding.severity is Severity.NOTE for finding in results.findings.values()):
            reason = f"backward: it raised {summarise(error)}"
            results.count(place_of_unowned("backward"), Status.INCONCLUSIVE, 1, reason)


def _random_like(output: Tensor, generator: torch.Generator) -> Tensor:
    dtype = torch.complex128 if output.is_complex() else torch.float64
    values = torch.randn(output.shape, generator=generator, dtype=dtype, device="cpu")
    values = values.to(output.dtype).to(output.device)
    return values if output.layout == torch.strided else laid_out(values, output.detach())
