"""The private APIs of TorchScript and `torch.compile`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

_torch: Any = torch
_Function = TypeVar("_Function", bound=Callable[..., Any])


def script_classes() -> tuple[Any, Any]:
    return _torch._C.ScriptFunction, _torch._C.ScriptMethod


def unoptimised_scripts() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _torch.jit.optimized_execution(False)
    return guard


def script_state(script: Any) -> dict[str, tuple[Any, str, Tensor]]:
    """The weights and buffers of a scripted method's module: by path, the holder, key and value."""
    state: dict[str, tuple[Any, str, Tensor]] = {}
    pending = [("", script.owner)] if isinstance(script, _torch._C.ScriptMethod) else []
    for prefix, module in pending:
        for table in (_torch._C.ParameterDict(module), _torch._C.BufferDict(module)):
            state |= {prefix + k: (module, k, v) for k, v in table.items() if v is not None}
        pending += [(f"{prefix}{k}.", child) for k, child in _torch._C.ModuleDict(module).items()]
    return state


DYNAMO = "torch._dynamo"


def frame_switch_slot() -> tuple[Any, str]:
    """The function through which compiled code turns dynamo on and off."""
    return importlib.import_module("torch._dynamo.eval_frame"), "_maybe_set_eval_frame"


def is_compile_wrapper(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper"


def frame_converter_slot() -> tuple[Any, str]:
    """The method through which dynamo compiles a frame."""
    return importlib.import_module("torch._dynamo.convert_frame").CatchErrorsWrapper, "__call__"


def mode_guard_slot() -> tuple[Any, str]:
    """The method that ties compiled code to the function modes that were on."""
    return importlib.import_module("torch._dynamo.guards").GuardBuilder, "TORCH_FUNCTION_STATE"


def mode_guard_ignoring(kind: type) -> Callable[[Any, Any], None]:
    @functools.wraps(getattr(*mode_guard_slot()))
    def build(builder: Any, guard: Any) -> None:
        manager = builder.check_fn_manager
        expected = [type(mode) for mode in manager.torch_function_mode_stack]

        def holds(_: object = None) -> bool:
            modes = map(
                _torch._C._get_function_stack_at, range(_torch._C._len_torch_function_stack())
            )
            return [type(mode) for mode in modes if type(mode) is not kind] == expected

        manager.torch_function_mode_stack_check_fn = never_compiled(holds, nor_its_callees=True)
        add = functools.partial(
            builder.guard_manager.root.add_lambda_guard, holds, ["the same modes"]
        )
        try:
            add(guard.user_stack)
        except TypeError:  # Older torch keeps no stack with a guard.
            add()

    return build


def traced_apply_slot() -> tuple[Any, str]:
    """Where dynamo meets a custom Function, whose class is then the variable's `fn_cls`."""
    return importlib.import_module(
        "torch._dynamo.variables.misc"
    ).AutogradFunctionVariable, "call_apply"


def graph_compiler_slot() -> tuple[Any, str]:
    return importlib.import_module("torch._dynamo.output_graph").OutputGraph, "call_user_compiler"


set_compiler: Callable[[object], object] = lambda callback: None  # noqa: E731
"""Sets dynamo's callback for this thread and returns the last. It must stay a C function, since
any Python frame that begins while a callback is set gets compiled."""
with contextlib.suppress(AttributeError):
    set_compiler = _torch._C._dynamo.eval_frame.set_eval_frame


def never_compiled(function: _Function, *, nor_its_callees: bool = False) -> _Function:
    frames = _torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if nor_its_callees else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def frame_left_to_python() -> Any:
    """What dynamo's frame converter returns for a frame that it skips."""
    return _torch._dynamo.types.ConvertFrameReturn()


def stacked_leaf_slot() -> tuple[Any, str]:
    """What makes each of the tensors that `stack_module_state` returns."""
    return _torch._functorch.functional_call, "construct_stacked_leaf"


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside the wrapper that `torch.compile` returns."""
    is_wrapper = type(module).__name__ == "OptimizedModule"
    return module.get_submodule("_orig_mod") if is_wrapper else module


def is_checkpoint_in_graph(target: object) -> bool:
    return getattr(target, "__name__", "") == "tag_activation_checkpoint"


def is_applied_in_graph(target: object) -> bool:
    return getattr(target, "__name__", "") == "autograd_function_apply"


def is_opaque_in_graph(target: object) -> bool:
    return is_applied_in_graph(target) or "functorch" in str(getattr(target, "__module__", ""))


def traced_value(variable: Any) -> Any:
    """A constant, a proxy for a node, or a container of these. It raises for other objects."""
    return variable.as_python_constant() if variable.is_python_constant() else variable.as_proxy()


def apply_of(function: Any) -> Callable[..., Any]:
    """In older torch, dynamo's stand-in reads its inputs from a closure, whatever it is passed."""
    code, apply = getattr(function.forward, "__code__", None), function.apply
    if function.__name__ != "ApplyTemplate" or code is None or "fwd_args" not in code.co_freevars:
        return apply  # type: ignore[no-any-return]
    cell = function.forward.__closure__[code.co_freevars.index("fwd_args")]

    def apply_to(*args: Any) -> Any:
        cell.cell_contents = (*args, *cell.cell_contents[len(args) :])
        return apply(*args)

    return apply_to


def traced_lines(function: Any) -> set[tuple[str, int]]:
    """The source lines from which dynamo traced this stand-in for a custom Function."""
    cells = [
        cell.cell_contents
        for method in (function.forward, function.backward)
        if function.__name__ == "ApplyTemplate"
        for cell in method.__closure__ or ()
    ]
    graphs = [cell.graph for cell in cells if isinstance(cell, torch.fx.GraphModule)]
    traces = [node.meta.get("stack_trace") or "" for graph in graphs for node in graph.nodes]
    found = re.findall(r'File "(.*?)", line (\d+)', "\n".join(traces))
    return {(path, int(line)) for path, line in found}
