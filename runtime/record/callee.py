"""What was called: a built-in op, a custom Function, or a region that is replayed whole."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradlint.core import ops
from gradlint.runtime import internals
from gradlint.runtime.sites import Origin, origin_of

TORCH_NAMESPACES = ("aten", "prims", "quantized", "_c10d_functional", "c10d")

_COLLECTIVE_FUNCTIONS = (
    "torch.distributed.nn.functional",
    "torch.distributed._functional_collectives",
)
_PLACING = ("_FromTorchTensor", "_ToTorchTensor", "Redistribute")


class Kind(enum.Enum):
    BUILTIN = "built-in op"
    FUNCTION = "custom Function"
    OPERATOR = "custom op"
    """A `torch.library` op, or a function of a C++ extension."""
    REGION = "region"
    """Compiled, scripted or transformed code, whose single ops cannot be seen."""
    CHECKPOINT = "checkpoint"
    """A reentrant checkpoint: a container, whose ops are recorded when it recomputes them."""


@dataclass(frozen=True, eq=False)
class Callee:
    name: str
    kind: Kind
    run: Callable[..., Any]
    definition: Any = None
    """The class, or the backward function, that a user would edit."""
    exact: Callable[..., Any] | None = None
    """What really ran, if `run` is only an equivalent that also works in a wider dtype."""
    is_pure: bool = False
    """A region that is known to be torch ops on its arguments, and nothing else."""
    applies: tuple[Callee, ...] = ()
    """The custom Functions and ops that a compiled graph was traced through."""

    @property
    def is_custom(self) -> bool:
        return self.kind in (Kind.FUNCTION, Kind.OPERATOR)

    @functools.cached_property
    def is_third_party(self) -> bool:
        """What `--only custom` asks for."""
        return self.is_custom and not self.is_from_torch

    @functools.cached_property
    def leads_to_custom(self) -> bool:
        """Whether it must be recorded for the sake of a third party's Function or op."""
        return self.is_third_party or self.kind is Kind.CHECKPOINT or bool(self.applies)

    @property
    def runs_foreign_code(self) -> bool:
        """Whether a replay runs code that may touch more than its arguments."""
        return self.kind is not Kind.BUILTIN

    @functools.cached_property
    def short_name(self) -> str:
        """`torch.Tensor.clamp_`, `aten::clamp_` and their alias `torch.clip_` are all `clamp_`."""
        return ops.canonical(self.name.replace("::", ".").rpartition(".")[2])

    @functools.cached_property
    def bare_name(self) -> str:
        """`add`, `add_` and `__add__` are all `add`."""
        return self.short_name.strip("_")

    @functools.cached_property
    def is_from_torch(self) -> bool:
        if self.definition is None:
            return self.kind is Kind.BUILTIN
        return str(self.definition.__module__).startswith("torch.")

    @property
    def drives_other_ranks(self) -> bool:
        """The Functions of DDP and FSDP only look like identities: they run the communication."""
        module = str(getattr(self.definition, "__module__", ""))
        is_plain = self.places_tensor or module in _COLLECTIVE_FUNCTIONS
        return module.startswith(("torch.distributed", "torch.nn.parallel")) and not is_plain

    @property
    def may_launch_cuda_graph(self) -> bool:
        """`make_graphed_callables`, or compiled code that has no eager form to replay instead."""
        is_graphed = getattr(self.definition, "__module__", "") == "torch.cuda.graphs"
        return is_graphed or (self.run is _refuse_wide and torch.cuda.is_initialized())

    @property
    def places_tensor(self) -> bool:
        """DTensor's `from_local`, `to_local` and `redistribute`."""
        return self.name in _PLACING and self.is_from_torch

    @functools.cached_property
    def is_collective(self) -> bool:
        module = str(getattr(self.run, "__module__", ""))
        return "c10d" in self.name or module.startswith("torch.distributed")

    @functools.cached_property
    def parameter_names(self) -> list[str]:
        if (schema := internals.schema_of(self.run)) is not None:
            return [argument.name for argument in schema.arguments]
        is_class = isinstance(self.definition, type)
        try:
            signature = inspect.signature(self.definition.forward if is_class else self.run)
        except (TypeError, ValueError):
            return _builtin_parameter_names(self.short_name)
        names = [
            name
            for name, parameter in signature.parameters.items()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        takes_ctx = is_class and (
            self.definition.setup_context is torch.autograd.Function.setup_context
        )
        return names[1:] if takes_ctx else names

    def name_at(self, position: int) -> str:
        """An argument's name, as forward knows it: `x`, or `weights[2]` among `*weights`."""
        names = self.parameter_names
        if position < len(names):
            return names[position]
        with contextlib.suppress(TypeError, AttributeError):
            if rest := inspect.getfullargspec(inspect.unwrap(self.definition.forward)).varargs:
                return f"{rest}[{position - len(names)}]"
        return f"argument {position}"


def _builtin_parameter_names(name: str) -> list[str]:
    schema = internals.schema_of(getattr(torch.ops.aten, name, None))
    names = [argument.name for argument in schema.arguments] if schema else []
    return ["input" if name == "self" else name for name in names]


def torch_callee(function: Callable[..., Any]) -> Callee:
    """The callee for anything that a torch function mode is shown."""
    if (schema := internals.schema_of(function)) is not None:
        is_builtin = schema.name.partition("::")[0] in TORCH_NAMESPACES
        return Callee(schema.name, Kind.BUILTIN if is_builtin else Kind.OPERATOR, function)
    if (extension := getattr(function, "extension_name", None)) is not None:
        return Callee(extension, Kind.OPERATOR, function)
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__"):
        descriptor = getattr(function, "__self__", None)
        attribute = getattr(getattr(descriptor, "fget", descriptor), "__name__", name)
        return Callee(f"Tensor.{attribute}{'=' * (name == '__set__')}", Kind.BUILTIN, function)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is not None and origin_of(code.co_filename) in (Origin.USER, Origin.PACKAGE):
        return Callee(name, Kind.REGION, function)
    return Callee(_public_name(function, name), Kind.BUILTIN, function)


def _public_name(function: Callable[..., Any], name: str) -> str:
    if "Tensor" in getattr(function, "__qualname__", ""):
        return f"Tensor.{name}"
    for namespace in (torch, torch.nn.functional, torch.linalg, torch.special, torch.fft):
        prefix = namespace.__name__.rpartition(".")[2] + "_"
        for candidate in (name, name.removeprefix(prefix)):
            if vars(namespace).get(candidate) is function:
                return f"{namespace.__name__}.{candidate}"
    return f"torch.{name}"


def function_callee(function: type, apply: Callable[..., Any]) -> Callee:
    if function.__name__ == "CompiledFunction" and function.__module__.startswith("torch."):
        # Compiled before the trace began. Its kernels work in one dtype only.
        return Callee("a compiled graph", Kind.REGION, _refuse_wide, exact=apply)
    is_checkpoint = function.__module__ == "torch.utils.checkpoint"
    kind = Kind.CHECKPOINT if is_checkpoint else Kind.FUNCTION
    return Callee(function.__name__, kind, apply, function)


def _refuse_wide(*args: Any, **kwargs: Any) -> Any:
    raise TypeError("a compiled kernel cannot change its dtype")
