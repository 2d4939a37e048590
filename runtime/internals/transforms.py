"""The private APIs of `torch.func` and forward AD."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime.internals.compilers import traced_lines
from gradlint.runtime.internals.eager import transforms_active
from gradlint.runtime.internals.operators import schema_of

_torch: Any = torch


def transform_slots() -> dict[str, tuple[Any, str]]:
    """Where each transform does its work, whichever alias it was called by."""
    eager = _torch._functorch.eager_transforms
    return {
        "vmap": (_torch._functorch.apis, "vmap_impl"),
        "grad": (eager, "grad_and_value_impl"),
        "vjp": (eager, "_vjp_with_argnums"),
        "jvp": (eager, "_jvp_with_argnums"),
    }


def map_batched(in_dims: Any, args: Any, change: Callable[[Tensor, int], Tensor]) -> Any:
    """Changes the arguments that `vmap` would batch."""
    _, dims, leaves, spec = _torch._functorch.vmap._process_batched_inputs(in_dims, args, change)
    pairs = zip(leaves, dims, strict=True)
    return spec.unflatten([leaf if dim is None else change(leaf, dim) for leaf, dim in pairs])


def transformed_apply_slot() -> tuple[Any, str]:
    """What `Function.apply` calls instead of its base class, under a transform."""
    return torch.autograd.function, "custom_function_call"


def is_generated_by_transform(function: type) -> bool:
    return function.__module__.startswith(("torch._functorch", "torch.autograd")) and not (
        traced_lines(function)
    )


def function_behind(function: Any) -> type:
    """The Function for which a transform generated this one, through any depth of transforms."""
    while function.__module__.startswith("torch._functorch"):
        wrapped = inspect.getclosurevars(function.backward).nonlocals.get("autograd_function")
        if wrapped is None:
            break
        function = wrapped
    source: type = function
    return source


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    guard: contextlib.AbstractContextManager[Any] = _torch._C._DisableFuncTorch()
    return guard


def transforms_suspended() -> contextlib.AbstractContextManager[Any]:
    """Unlike `outside_transforms`, it also allows `requires_grad_`."""
    if not transforms_active():
        return contextlib.nullcontext()
    suspend = _torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack
    guard: contextlib.AbstractContextManager[Any] = suspend()
    return guard


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor inside a transform's wrappers; of a batch, the first sample."""
    functorch = _torch._C._functorch
    if not functorch.is_functorch_wrapped_tensor(tensor):
        return tensor
    inner = unwrapped(functorch.get_unwrapped(tensor))
    is_batched = functorch.is_batchedtensor(tensor)
    return inner.select(functorch.maybe_get_bdim(tensor), 0) if is_batched else inner


def layers_of(tensor: Tensor) -> list[Tensor]:
    """The tensor as each transform sees it, from the innermost transform to none."""
    functorch, layers = _torch._C._functorch, [tensor]
    while functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(functorch.get_unwrapped(layers[-1]))
    return layers


def innermost_batch(tensor: Tensor) -> tuple[int, int] | None:
    """The level of the innermost `vmap` that has batched the tensor, and the batch's axis."""
    functorch = _torch._C._functorch
    batched = next(filter(functorch.is_batchedtensor, layers_of(tensor)), None)
    if batched is None:
        return None
    return functorch.maybe_get_level(batched), functorch.maybe_get_bdim(batched)


def without_transforms() -> contextlib.AbstractContextManager[Any]:
    """Unlike `outside_transforms`, it lets new ones begin."""
    stack = _torch._functorch.pyfunctorch
    guard: contextlib.AbstractContextManager[Any] = stack.temporarily_clear_interpreter_stack()
    return guard


def transformable_apply(function: type) -> Callable[..., Any]:
    return functools.partial(getattr(*transformed_apply_slot()), function)


def has_batching_rule(operator: object) -> bool:
    if (schema := schema_of(operator)) is None:
        return False
    name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    return bool(_torch._C._dispatch_has_kernel_for_dispatch_key(name, "FuncTorchBatched"))


def registered_vmap(operator: object) -> Callable[..., Any] | None:
    """The function that `register_vmap` was given, for an op that `custom_op` made."""
    definition = _torch._library.custom_ops.OPDEFS.get(schema_of(operator).name)
    return getattr(definition, "_vmap_fn", None)


def is_in_dual_level() -> bool:
    return bool(_torch.autograd.forward_ad._current_level >= 0)


@contextlib.contextmanager
def in_dual_level() -> Iterator[None]:
    """Levels do not nest, so the program's own is used if it has one open."""
    forward_ad = _torch.autograd.forward_ad
    level = contextlib.nullcontext() if is_in_dual_level() else forward_ad.dual_level()
    with level, forward_ad._set_fwd_grad_enabled(True):
        yield


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    """The public one first scripts the formulas of built-ins, which takes seconds."""
    dual: Tensor = _torch._make_dual(primal, tangent, _torch.autograd.forward_ad._current_level)
    return dual


def is_nested_forward_ad(error: BaseException) -> bool:
    return "Nested forward mode AD" in str(error)


def has_tangent(tensor: Tensor) -> bool:
    """At any level. A transform's tangent can only be read while that transform is innermost."""
    if not transforms_active():
        return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    functorch = _torch._C._functorch
    innermost = functorch.peek_interpreter_stack()
    if functorch.maybe_get_level(tensor) == innermost.level():
        is_forward = innermost.key() == functorch.TransformType.Jvp
        if is_forward and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            return True
        tensor = functorch.get_unwrapped(tensor)
    with _torch._functorch.pyfunctorch.temporarily_pop_interpreter_stack():
        return has_tangent(tensor)
