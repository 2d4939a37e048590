"""The private APIs of autograd's nodes, engine and modes, tensors and modules."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

_torch: Any = torch
_FUNCTION_APPLY = vars(torch.autograd.Function).get("apply")

GRAD_MODE_SWITCH = "_set_grad_enabled"
"""What a torch function mode is shown of `no_grad` and its kin."""

_REQUIRED = (
    "_C._FunctionBase.apply",
    "_guards.TracingContext",
    "_C._get_dispatch_mode",
    "_C._are_functorch_transforms_active",
    "_C._autograd._get_sequence_nr",
    "_C._current_autograd_node",
    "_C._current_graph_task_id",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.eval_frame.set_eval_frame",
    "_C._is_torch_function_mode_enabled",
    "_C._DisableFuncTorch",
    "_functorch.apis.vmap_impl",
    "_functorch.eager_transforms._jvp_with_argnums",
    "_functorch.eager_transforms.grad_and_value_impl",
    "autograd.function.custom_function_call",
    "_C._functions.AccumulateGrad",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._len_torch_function_stack",
    "_C._storage_id",
    "_C._storage_Use_Count",
    "_C._vmapmode_increment_nesting",
    "_C._pop_torch_function_stack",
    "_C._push_on_torch_function_stack",
    "_C.DisableTorchFunction",
    "autograd.Variable._execution_engine.run_backward",
    "autograd.function._SingleLevelFunction",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._len_torch_dispatch_stack",
    "nn.Module._call_impl",
    "Tensor._base",
    "UntypedStorage._cdata",
)


def missing_apis() -> list[str]:
    missing = []
    for name in _REQUIRED:
        try:
            functools.reduce(getattr, name.split("."), torch)
        except AttributeError:
            missing.append(f"torch.{name}")
    return missing


def next_sequence_number() -> int:
    """The number that the next autograd node made on this thread will get."""
    return int(_torch._C._autograd._get_sequence_nr())


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def was_made_since(node: Node, since: int) -> bool:
    number = sequence_number(node)
    # Nodes that only raise are unnumbered, so that the engine runs them first.
    return since <= number < next_sequence_number() or number == 2**64 - 1


def is_accumulator(node: Node) -> bool:
    return type(node) is _torch._C._functions.AccumulateGrad


def accumulated_leaf(accumulator: Any) -> Tensor:
    leaf: Tensor = accumulator.variable
    return leaf


def metadata_of(node: Any) -> dict[str, Any]:
    metadata: dict[str, Any] = node.metadata
    return metadata


def hooks_beside(handle: RemovableHandle) -> dict[int, Callable[..., Any]]:
    """The table that holds this hook, and the others of its kind on the same node."""
    hooks: dict[int, Callable[..., Any]] = handle.hooks_dict_ref() or {}
    return hooks


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_engine_entry(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def is_mode_entry(frame: FrameType) -> bool:
    return frame.f_code is torch.overrides.handle_torch_function.__code__


def is_backward_entry(frame: FrameType) -> bool:
    """Whether the engine runs a custom Function's backward from this frame."""
    code = frame.f_code
    return code.co_name.startswith("apply") and code.co_filename == torch.autograd.function.__file__


def function_of(node: Node) -> type | None:
    """The custom Function whose backward this node runs."""
    return getattr(node, "_forward_cls", None)


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version_of(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else int(tensor._version)


def sum_of_norms(tensors: Sequence[Tensor]) -> Tensor:
    """In one fused op, where they share a device and a dtype."""
    return torch.stack(_torch._foreach_norm(tensors)).sum(0, keepdim=True)


def norms_in_float64(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(_torch._foreach_norm(tensors, 2, dtype=torch.float64))


def loss_scale(scaler: object) -> Tensor | None:
    """The scale of a `GradScaler`, read without `get_scale`, which waits for the device."""
    return getattr(scaler, "_scale", None)


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def storage_id_of(tensor: Tensor) -> int | None:
    try:
        return int(_torch._C._storage_id(tensor))
    except RuntimeError:  # It has no storage.
        return None


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is plain numbers, which a replay can copy and perturb."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn)
        and not _torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not is_batched_gradient(tensor)
    )


def is_batched_gradient(tensor: Tensor) -> bool:
    """As under `is_grads_batched`, and in a vectorised Jacobian."""
    return bool(_torch._C._functorch.is_legacy_batchedtensor(tensor))


@contextlib.contextmanager
def outside_batched_gradients() -> Iterator[None]:
    """Leaves the mode of batched gradients, which refuses every random op."""
    enter, leave = _torch._C._vmapmode_increment_nesting, _torch._C._vmapmode_decrement_nesting
    depth = enter() - 1
    for _ in range(depth + 1):
        leave()
    try:
        yield
    finally:
        for _ in range(depth):
            enter()


def writable_alias(tensor: Tensor) -> Tensor:
    """The same memory as a result of the graph that is no view, and so may be written to."""
    alias: Tensor = _torch.ops.aten._unsafe_view(tensor, tensor.shape)
    return alias


def transforms_active() -> bool:
    return bool(_torch._C._are_functorch_transforms_active())


def in_backward() -> bool:
    return bool(_torch._C._current_graph_task_id() != -1)


def is_accumulating() -> bool:
    """Whether the engine is at a leaf, running its hooks."""
    return is_accumulator(_torch._C._current_autograd_node())


def is_apply_native() -> bool:
    """From torch 2.14, `Function.apply` is the C method itself, with no Python in between."""
    return not isinstance(_FUNCTION_APPLY, classmethod)


def apply_slot() -> tuple[type, str]:
    """The lowest place at which every `apply` can be overridden."""
    below = _torch.autograd.function._SingleLevelFunction
    return (torch.autograd.Function if is_apply_native() else below), "apply"


def native_apply(function: type) -> Callable[..., Any]:
    bound: Callable[..., Any] = vars(_torch._C._FunctionBase)["apply"].__get__(None, function)
    return bound


def context_class() -> type:
    """The base of every ctx, which `apply` instantiates just before it runs forward."""
    base: type = _torch.autograd.function.BackwardCFunction
    return base


def backward_slots() -> list[tuple[type, str]]:
    """The methods through which the engine runs any custom backward."""
    base = context_class()
    return [(base, name) for name in ("apply", "apply_boxed") if name in vars(base)]


def engine_slot() -> tuple[Any, str]:
    """The attribute through which every backward pass reaches the engine."""
    return torch.autograd.Variable, "_execution_engine"


def module_call_code() -> Any:
    return torch.nn.Module._call_impl.__code__


def vjp(
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    inputs: Sequence[Tensor],
    *,
    retain_graph: bool,
    create_graph: bool,
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, but with the active function modes left on inside backward."""
    gradients: Sequence[Tensor | None] = getattr(*engine_slot()).run_backward(
        tuple(outputs),
        tuple(cotangents),
        retain_graph,
        create_graph,
        tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=False,
    )
    return gradients


def unobserved() -> contextlib.AbstractContextManager[None]:
    """Keeps the tracer's own tensor operations from every mode and subclass."""
    guard: contextlib.AbstractContextManager[None] = _torch._C.DisableTorchFunction()
    return guard


def swap_modes(choose: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Replace this thread's stack of function modes, and return the old one."""
    depth = _torch._C._len_torch_function_stack()
    stack = [_torch._C._pop_torch_function_stack() for _ in range(depth)][::-1]
    for mode in choose(stack):
        _torch._C._push_on_torch_function_stack(mode)
    return stack


@contextlib.contextmanager
def modes(choose: Callable[[list[Any]], list[Any]]) -> Iterator[None]:
    previous = swap_modes(choose)
    try:
        yield
    finally:
        swap_modes(lambda _: previous)


def outside_function_modes() -> contextlib.AbstractContextManager[None]:
    """The default device stays."""
    return modes(lambda stack: list(filter(is_default_device_mode, stack)))


def without_mode(mode: TorchFunctionMode) -> contextlib.AbstractContextManager[None]:
    return modes(lambda stack: [other for other in stack if other is not mode])


def with_mode(mode: TorchFunctionMode) -> contextlib.AbstractContextManager[None]:
    return modes(lambda stack: stack if mode in stack else [*stack, mode])


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack hooks that are in force on this thread."""
    hooks: tuple[Any, Any] | None = _torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


@contextlib.contextmanager
def outside_saved_tensor_hooks() -> Iterator[None]:
    autograd = _torch._C._autograd
    with contextlib.ExitStack() as stack:
        while (hooks := saved_tensor_hooks()) is not None:
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def is_default_device_mode(mode: object) -> bool:
    return type(mode).__name__ == "DeviceContext"


def must_lie_lowest(mode: object) -> bool:
    """That of `set_default_device` must. That of `with torch.device(...)` is popped off the top."""
    return mode is getattr(_torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def running_node() -> Node | None:
    node: Node | None = _torch._C._current_autograd_node()
    return node


def has_active_mode() -> bool:
    return bool(_torch._C._is_torch_function_mode_enabled())


def is_being_traced() -> bool:
    """Whether the program is only being turned into a graph, by `jit.trace` or a compiler."""
    fake_mode = _torch._C._get_dispatch_mode(_torch._C._TorchDispatchModeKey.FAKE)
    return bool(_torch._C._is_tracing() or fake_mode or _torch._guards.TracingContext.try_get())


def gradcheck_slot() -> tuple[Any, str]:
    return importlib.import_module("torch.autograd.gradcheck"), "_gradcheck_helper"


def module_call_slot() -> tuple[type, str]:
    """The method through which every module runs its hooks and its forward."""
    return torch.nn.Module, "_call_impl"


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors, in Python or in C++, view this storage."""
    return int(_torch._C._storage_Use_Count(storage._cdata)) - 1


def is_held_by_torch(tensor: Tensor) -> bool:
    """Whether C++ refers to this very tensor, as the engine does to a gradient on its way."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]
