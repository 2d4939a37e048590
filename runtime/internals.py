"""Every private torch API that the tracer uses, so that a new torch breaks one file."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

_torch: Any = torch
_Function = TypeVar("_Function", bound=Callable[..., Any])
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


def all_finite(tensors: list[Tensor]) -> bool:
    """In one fused op and one read, where they share a device and a dtype."""
    return math.isfinite(torch.stack(_torch._foreach_norm(tensors)).sum())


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
    """Their mode refuses every random op."""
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


def without_mode(mode: TorchFunctionMode) -> contextlib.AbstractContextManager[None]:
    return modes(lambda stack: [other for other in stack if other is not mode])


def with_mode(mode: TorchFunctionMode) -> contextlib.AbstractContextManager[None]:
    return modes(lambda stack: stack if mode in stack else [*stack, mode])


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


def intercepting_operators(
    handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any],
) -> contextlib.AbstractContextManager[Any]:
    """A context in which `handle` is given each operator of the dispatcher, to run it."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interceptor(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            # Otherwise the first operation imports dynamo, which takes seconds.
            return False

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            with unobserved():
                return handle(func, args, kwargs or {})

    return Interceptor()  # type: ignore[no-untyped-call]


def is_collective(operator: Any) -> bool:
    return "c10d" in operator.namespace or operator.namespace in ("_dtensor", "symm_mem")


def outside_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    if not _torch._C._len_torch_dispatch_stack():
        return contextlib.nullcontext()
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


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


# torch.func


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


# Forward AD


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


# TorchScript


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


# torch.compile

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


# Modules


def module_call_slot() -> tuple[type, str]:
    """The method through which every module runs its hooks and its forward."""
    return torch.nn.Module, "_call_impl"


# Process groups and DDP

_COLLECTIVE_METHODS = {
    "all_reduce": "allreduce allreduce_coalesced",
    "broadcast": "broadcast",
    "all_gather": "allgather _allgather_base all_gather_single",
    "gather": "gather",
    "reduce_scatter": "reduce_scatter _reduce_scatter_base reduce_scatter_single",
    "all_to_all": "alltoall alltoall_base all_to_all_single",
}


def collective_methods() -> dict[str, str]:
    """The methods of `ProcessGroup` that this torch has, with the collective that each runs."""
    return {
        method: name
        for name, methods in _COLLECTIVE_METHODS.items()
        for method in methods.split()
        if hasattr(_torch.distributed.ProcessGroup, method)
    }


def ranks_of(group: object) -> tuple[int, ...]:
    """None for a group that was made past `torch.distributed`."""
    return tuple(_torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, ()))


def job() -> object:
    """Equal for the processes that met through one store."""
    store = _torch.distributed.distributed_c10d._get_default_store()
    while isinstance(store, _torch.distributed.PrefixStore):
        store = store.underlying_store
    return getattr(store, "path", None) or getattr(store, "port", None)


def ddp_ready_slot() -> tuple[type, str]:
    """The method that a DDP calls once it knows its module and its group."""
    return torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper"


def ddp_forward_slot() -> tuple[type, str]:
    return torch.nn.parallel.DistributedDataParallel, "_post_forward"


def nothing_compiled_in(function: _Function) -> _Function:
    """Neither it nor what it calls, though dynamo be running the frames around it."""
    frames = _torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def has_communication_hook(ddp: object) -> bool:
    return bool(getattr(ddp, "_comm_hooks", None))


# Calls that span ranks


class Sharding(NamedTuple):
    ranks: tuple[int, ...]
    """Of the mesh, row by row."""
    mesh: tuple[int, ...]
    placements: tuple[int | str | None, ...]
    """For each axis of the mesh: the sharded dimension, the pending reduction, or None."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def store_under(prefix: str) -> Any:
    """A part of the store through which the ranks found each other."""
    c10d = _torch.distributed.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_default_store())


def gloo_group(store: Any, rank: int, size: int, timeout: object) -> Any:
    """Unlike `new_group`, it is not counted among the program's groups."""
    return _torch.distributed.ProcessGroupGloo(store, rank, size, timeout)


def ranks_addressed(group: Any) -> tuple[int, ...]:
    """Of a group as an operator is given it."""
    c10d = _torch.distributed.distributed_c10d
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)
    elif isinstance(group, _torch.ScriptObject):
        group = c10d.ProcessGroup.unbox(group)
    return tuple(c10d.get_process_group_ranks(group))


def reduction_of(reduction: Any) -> str:
    if reduction is None or isinstance(reduction, str):
        return (reduction or "").lower()
    return str(_torch.distributed.ReduceOp.RedOpType(reduction.op()).name.lower())


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return (
        dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    )


def as_finished(operator: Any, written: Any) -> Any:
    """What a c10d operator returns once its work is done."""
    future: Any = torch.futures.Future()
    future.set_result(written)
    work = _torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (None, work, (written, work))[len(operator._schema.returns)]


def is_wait(operator: Any) -> bool:
    """These functional collectives send nothing."""
    return str(schema_of(operator).name).endswith(("::wait_tensor", "::_wrap_tensor_autograd"))


def run_kernel(operator: Any, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator past the dispatch modes, which stay on for what its kernel calls."""
    key = _torch._C._dispatch_key_parse(_torch._C._dispatch_key_for_device(device.type))
    return operator.redispatch(_torch._C.DispatchKeySet(key), *args, **kwargs)


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor" and hasattr(tensor, "_local_tensor")


def local_part(tensor: Any) -> Tensor:
    """What a DTensor holds on this rank, or a collective's result once it has arrived."""
    local: Any = tensor._local_tensor if is_dtensor(tensor) else tensor
    if type(local).__name__ == "AsyncCollectiveTensor":
        local = local.elem
        with torch.no_grad():
            _torch.ops._c10d_functional.wait_tensor(local)
    plain: Tensor = local
    return plain


def sharding_of(tensor: Any) -> Sharding | None:
    """None if the pieces of this DTensor are placed in an unusual way."""
    spec, placements = tensor._spec, list[int | str | None]()
    for each in spec.placements:
        match type(each).__name__.lstrip("_"):
            case "Shard":
                placements.append(each.dim)
            case "Replicate":
                placements.append(None)
            case "Partial" | "MaskPartial":
                placements.append(each.reduce_op)
            case _:
                return None
    is_usual = getattr(spec, "is_default_device_order", lambda _: True)
    if not is_usual(getattr(spec, "shard_order", None)) or spec.mesh.get_coordinate() is None:
        return None
    mesh = spec.mesh.mesh
    ranks = tuple(mesh.flatten().tolist())
    return Sharding(ranks, tuple(mesh.shape), tuple(placements), tuple(spec.shape), spec.stride)


def without_masked_rows(tensor: Any, local: Tensor) -> Tensor:
    """A sharded embedding zeroes the rows of other ranks only when its result is reduced."""
    for placement in tensor._spec.placements:
        mask = getattr(placement, "mask_buffer", None)
        if mask is not None and mask.data is not None:
            local = local.detach().clone()
            mask.apply_mask(local)
    return local


# Memory


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors, in Python or in C++, view this storage."""
    return int(_torch._C._storage_Use_Count(storage._cdata)) - 1


def is_held_by_torch(tensor: Tensor) -> bool:
    """Whether C++ refers to this very tensor, as the engine does to a gradient on its way."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]
