"""Traces one call, forward and backward, and leaves its caller's state as it was."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.core.findings import Severity
from gradlint.core.monitor import Monitor
from gradlint.core.options import TraceOptions
from gradlint.results.process import Results
from gradlint.results.status import NodeGroup, Status
from gradlint.runtime import internals
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.record import ownership
from gradlint.runtime.record.autocast import Autocast
from gradlint.runtime.replay.isolation import neutral_settings
from gradlint.runtime.replay.keeping import Keeper, gradients_set_aside
from gradlint.runtime.replay.layout import laid_out
from gradlint.runtime.reporting.graph_summary import place_of_unowned
from gradlint.runtime.sites import IS_OWN_ERROR, summarise
from gradlint.runtime.tracer.tracer import Tracer
from gradlint.runtime.tracer.whole_call import WholeCall
from gradlint.runtime.verify.cap import CallCap
from gradlint.runtime.verify.whole_recording import (
    callee_of,
    flattened,
    function_class_of,
    record_whole,
    tensors_of,
)

_NO_GRADIENT = (
    "no input requires a gradient, so there is nothing to verify; "
    "call `.requires_grad_()` on the floating-point arguments"
)


def trace_call(
    function: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    options: TraceOptions,
    monitor: Monitor | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    cap: CallCap | None = None,
) -> Results:
    """`function` is a Function class, a callable or a module. Its backward's errors are results.

    Unless `options.only` is given, the call is also checked as a whole, and ValueError is raised
    if nothing in it requires a gradient.
    """
    args = tuple(args) if isinstance(args, (tuple, list)) else (args,)
    kwargs, results = dict(kwargs or {}), Results()
    function = _callable(function, "function")
    callee = callee_of(function)
    plain = None if reference is None else callee_of(_callable(reference, "reference"))
    alone = dataclasses.replace(options, is_training=False, only_narrows_recording=True)
    tracer = Tracer(alone, results, monitor or Monitor(), cap)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        keeper = Keeper(
            [function_class_of(function) or function, reference, *args, *kwargs.values()]
        )
        stack.callback(keeper.restore)
        stack.enter_context(gradients_set_aside(keeper.tensors))
        copies = _private((args, kwargs))
        given = [each.grad_fn for each in (*tensors_in(copies), *keeper.tensors)]
        older = [node for node in ownership.walk(given) if not internals.is_accumulator(node)]
        stack.enter_context(ownership.as_scaffolding(older))
        tracer.start()
        stack.callback(tracer.stop)
        run = function if function_class_of(function) is None else callee.run
        result = run(*copies[0], **copies[1])
        outputs = [each for each in tensors_of(result) if each.requires_grad]
        _backward(outputs, results)
        if options.only:
            return results
        if not (outputs or results.findings or any(t.requires_grad for t in tensors_in(copies))):
            raise ValueError(_NO_GRADIENT)
        with tracer.paused(), neutral_settings():
            keeper.restore()
            roots = [function_class_of(function) or function, reference]
            if len(tensors_of(result)) > len(tensors_in(result)):
                callee, plain = flattened(callee), plain and flattened(plain)
            whole = record_whole(callee, args, kwargs, keeper.tensors, roots)
            WholeCall(whole, options, results).check(plain)
    return results


def _callable(value: Callable[..., Any], role: str) -> Callable[..., Any]:
    if isinstance(value, torch.autograd.Function):
        return type(value)
    if not callable(value):
        raise TypeError(f"`{role}` must be a Function class, a callable or a module, not {value!r}")
    if isinstance(value, type) and issubclass(value, torch.nn.Module):
        raise TypeError(f"`{role}` is the class {value.__name__}; pass an instance of it")
    return value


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
            group = NodeGroup(Status.INCONCLUSIVE, "backward", f"it raised {summarise(error)}")
            results.count(place_of_unowned("backward"), group, 1)


def _random_like(output: Tensor, generator: torch.Generator) -> Tensor:
    dtype = torch.complex128 if output.is_complex() else torch.float64
    values = torch.randn(output.shape, generator=generator, dtype=dtype, device="cpu")
    values = values.to(output.dtype).to(output.device)
    return values if output.layout == torch.strided else laid_out(values, output.detach())
