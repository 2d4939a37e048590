"""The private APIs of the dispatcher's operators and `torch.library`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradlint.runtime.internals.eager import unobserved

_torch: Any = torch


def schema_of(function: object) -> Any:
    """The schema of a `torch.ops` operator, or None for any other callable."""
    if isinstance(function, _torch._ops.OpOverloadPacket):
        function = getattr(function, function.overloads()[0])
    return function._schema if isinstance(function, _torch._ops.OpOverload) else None


def custom_op_class() -> Any:
    return _torch.library.CustomOpDef


def operator_of(value: object) -> Any:
    """The overload behind a `custom_op` or a `torch.ops` operator, or None for anything else."""
    if isinstance(value, custom_op_class()):
        return value._opoverload
    if isinstance(value, _torch._ops.OpOverloadPacket):
        return getattr(value, value.overloads()[0])
    return value if isinstance(value, _torch._ops.OpOverload) else None


def implementation_of(operator: str) -> Callable[..., Any] | None:
    """The function that `torch.library.custom_op` made the operator of."""
    return getattr(_torch._library.custom_ops.OPDEFS.get(operator), "_init_fn", None)


def calls_custom_operator(frame: FrameType) -> bool:
    """Whether the frame hands an operator that is not torch's own to the dispatcher."""
    if frame.f_code.co_name != "__call__" or frame.f_globals is not vars(_torch._ops):
        return False
    schema = schema_of(frame.f_locals.get(frame.f_code.co_varnames[0]))
    return schema is not None and not schema.name.startswith(("aten::", "prims::", "profiler::"))


def is_inside_function() -> bool:
    """In the forward of a custom Function, which alone switches forward mode off."""
    return not _torch._C._is_fwd_grad_enabled()


def operator_classes() -> tuple[Any, Any]:
    return _torch._ops.OpOverload, _torch._ops.OpOverloadPacket


def namespace_of(operator: Any) -> str:
    is_packet = isinstance(operator, _torch._ops.OpOverloadPacket)
    return str(operator._qualified_op_name.partition("::")[0] if is_packet else operator.namespace)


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


def operator_behind(generated: Any) -> str | None:
    """The name of the custom op for which `register_autograd` generated this Function."""
    if not generated.__name__.startswith("GeneratedBackwardFor_"):
        return None
    schema = schema_of(inspect.getclosurevars(generated.forward).nonlocals.get("op"))
    return str(schema.name if schema else generated.__name__)


@contextlib.contextmanager
def as_script_builtin(function: Callable[..., Any], operator: str) -> Iterator[None]:
    """The table is keyed by id, so an entry must not outlive its function."""
    _torch.jit._builtins._register_builtin(function, operator)
    try:
        yield
    finally:
        del _torch.jit._builtins._get_builtin_table()[id(function)]


class _Interceptor(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operation imports dynamo, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unobserved():
            return self._handle(func, args, kwargs or {})


def intercepting_operators(
    handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any],
) -> contextlib.AbstractContextManager[Any]:
    """A context in which `handle` is given each operator of the dispatcher, to run it."""
    return _Interceptor(handle)


def is_collective(operator: Any) -> bool:
    return "c10d" in operator.namespace or operator.namespace in ("_dtensor", "symm_mem")


def outside_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    if not _torch._C._len_torch_dispatch_stack():
        return contextlib.nullcontext()
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()
