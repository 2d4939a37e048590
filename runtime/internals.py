"""Every private torch API that the tracer uses, so that a new torch breaks one file."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

_torch: Any = torch

_REQUIRED = (
    "_C._are_functorch_transforms_active",
    "_C._autograd._get_sequence_nr",
    "_C._current_autograd_node",
    "_C._current_graph_task_id",
    "_C._functions.AccumulateGrad",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._len_torch_function_stack",
    "_C._pop_torch_function_stack",
    "_C._push_on_torch_function_stack",
    "_C.DisableTorchFunction",
    "autograd.Variable._execution_engine.run_backward",
    "autograd.function._SingleLevelFunction",
    "autograd.graph.Node._sequence_nr",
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


def function_of(node: Node) -> type | None:
    """The custom Function whose backward this node runs."""
    return getattr(node, "_forward_cls", None)


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is plain numbers, which a replay can copy and perturb."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn)
        and not _torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not _torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def transforms_active() -> bool:
    return bool(_torch._C._are_functorch_transforms_active())


def in_backward() -> bool:
    return bool(_torch._C._current_graph_task_id() != -1)


def is_accumulating() -> bool:
    """Whether the engine is at a leaf, running its hooks."""
    return is_accumulator(_torch._C._current_autograd_node())


def function_base() -> type:
    """The class whose `apply` every custom Function ends up in."""
    base: type = _torch.autograd.function._SingleLevelFunction
    return base


def engine_slot() -> tuple[Any, str]:
    """The attribute through which every backward pass reaches the engine."""
    return torch.autograd.Variable, "_execution_engine"


def module_call_code() -> Any:
    return torch.nn.Module._call_impl.__code__


def pull_back(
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


def without_mode(mode: TorchFunctionMode) -> contextlib.AbstractContextManager[None]:
    return modes(lambda stack: [other for other in stack if other is not mode])


def with_mode(mode: TorchFunctionMode) -> contextlib.AbstractContextManager[None]:
    return modes(lambda stack: stack if mode in stack else [*stack, mode])


def schema_of(function: object) -> Any:
    """The schema of a `torch.ops` operator, or None for any other callable."""
    if isinstance(function, _torch._ops.OpOverloadPacket):
        function = getattr(function, function.overloads()[0])
    return function._schema if isinstance(function, _torch._ops.OpOverload) else None


def registered_backward(generated: Any) -> Callable[..., Any] | None:
    """The user's formula behind the Function that `register_autograd` generates."""
    pending = [generated.backward]
    while pending:
        for cell in pending.pop().__closure__ or ():
            if hasattr(cell.cell_contents, "_backward_fn"):
                formula: Callable[..., Any] | None = cell.cell_contents._backward_fn
                return formula
            if getattr(cell.cell_contents, "__name__", "") == "backward":
                pending.append(cell.cell_contents)
    return None


def declare_script_builtin(function: Callable[..., Any], operator: str) -> None:
    _torch.jit._builtins._register_builtin(function, operator)


def blocking_collectives(
    refuse: Callable[[str], BaseException],
) -> contextlib.AbstractContextManager[Any]:
    """A context in which any `torch.distributed` operation raises before it is sent."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class NoCollectives(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            # Otherwise the first operation imports dynamo, which takes seconds.
            return False

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if "c10d" in func.namespace or func.namespace in ("_dtensor", "symm_mem"):
                raise refuse(str(func))
            return func(*args, **(kwargs or {}))

    return NoCollectives()  # type: ignore[no-untyped-call]
