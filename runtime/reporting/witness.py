"""Writes a failing call as a few lines of Python that can be pasted, and that fail again."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradlint.core.findings import Finding
from gradlint.runtime import internals
from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.replay.arguments import Arguments
from gradlint.runtime.source.definitions import definition_of

_MOST_LITERALS = 4096
_TAKEN = frozenset({"torch", "gradlint", "load", "Path"})


class _Unspeakable(Exception):
    """Something in the call cannot be written as Python."""


@dataclasses.dataclass(frozen=True)
class Example:
    arguments: Arguments
    seeded: frozenset[int] = frozenset()
    """The tensors that `seeded_like` made, in their order."""


def seeded_like(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    """What the witness's own lines draw."""
    generator = torch.Generator().manual_seed(0)
    return {
        index: torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
        for index, tensor in tensors.items()
    }


def with_witness(
    finding: Finding,
    call: Call,
    example: Example,
    *,
    order: int = 1,
    reference: Callee | None = None,
) -> Finding:
    """The finding as it is, if an argument is an object or the callee has no name to import."""
    try:
        text = _Writer(call).text(example, order, reference)
    except _Unspeakable:
        return finding
    return dataclasses.replace(finding, evidence={**finding.evidence, "witness": text})


class _Writer:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._imports = {"import gradlint": None, "import torch": None}
        self._lines: list[str] = []
        self._names: dict[int, str] = {}

    def text(self, example: Example, order: int, reference: Callee | None) -> str:
        arguments = example.arguments
        passed = sorted(arguments.passed())
        literal = [arguments.tensors[index] for index in passed if index not in example.seeded]
        if sum(tensor.numel() for tensor in literal) > _MOST_LITERALS:
            raise _Unspeakable
        words = [self._callable(self._call.callee)]
        last = [f"reference={self._callable(reference)}"] if reference else []
        self._lines += ["torch.manual_seed(0)"] * bool(example.seeded)
        for index in passed:
            self._define(index, arguments.tensors[index], is_seeded=index in example.seeded)
        values = arguments.values.items()
        words.append(self._value(tuple(value for key, value in values if isinstance(key, int))))
        if kwargs := {key: value for key, value in values if isinstance(key, str)}:
            words.append(self._value(kwargs))
        verify = f"gradlint.verify({', '.join([*words, *last, *['order=2'] * (order == 2)])})"
        for kind, dtype in self._call.autocast.dtypes.items():
            verify = f"with torch.autocast({kind!r}, {dtype}):\n    {verify}" if dtype else verify
        return "\n".join([*self._imports, "", *self._lines, verify, ""])

    def _define(self, index: int, tensor: Tensor, *, is_seeded: bool) -> None:
        name = self._call.input_name(index)
        is_free = name.isidentifier() and name not in _TAKEN and name not in self._names.values()
        name = self._names[index] = name if is_free else f"tensor_{index}"
        if tensor.layout != torch.strided:
            raise _Unspeakable
        device = "" if tensor.is_cpu else f", device={str(tensor.device)!r}"
        if is_seeded:
            values = f"torch.randn({list(tensor.shape)}).to(dtype={tensor.dtype}{device})"
        else:
            values = f"torch.tensor({_literal(tensor.tolist(), tensor.dtype)}, "
            values += f"dtype={tensor.dtype}{device})"
            values += "" if tensor.numel() else f".view({list(tensor.shape)})"
        self._lines.append(f"{name} = {values}")
        self._lines += _laying_out(name, tensor)
        if self._call.inputs[index].requires_grad:
            self._lines.append(f"{name}.requires_grad_()")

    def _value(self, value: Any) -> str:
        if isinstance(value, Slot) and value.window is None:
            return self._names[value.index]
        if type(value) in (tuple, list, torch.Size):
            items = ", ".join(map(self._value, value))
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        if type(value) is dict:
            pairs = (f"{self._value(key)}: {self._value(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, enum.Enum):
            return f"{self._imported(type(value))}[{value.name!r}]"
        if type(value) is torch.device:
            return f"torch.device({str(value)!r})"
        if type(value) in (float, complex):
            return _literal(value, torch.float64)
        if type(value) in (bool, int, str, type(None), torch.dtype):
            return repr(value)
        raise _Unspeakable

    def _callable(self, callee: Callee) -> str:
        if isinstance(callee.definition, type):
            return self._imported(callee.definition)
        if "::" not in callee.name:
            return self._imported(callee.run)
        home = callee.definition or internals.implementation_of(callee.name)
        module = getattr(home, "__module__", None)
        if module in sys.modules and module != "__main__":
            self._imports[f"import {module}"] = None
        elif home is not None:
            return self._loaded(callee.name, home)
        return f"torch.ops.{callee.name.replace('::', '.')}"

    def _imported(self, target: Any) -> str:
        module, name = getattr(target, "__module__", None), getattr(target, "__name__", "")
        for path in (getattr(target, "__qualname__", name), name):
            found = functools.reduce(
                lambda owner, part: getattr(owner, part, None),
                path.split("."),
                sys.modules.get(module),  # type: ignore[arg-type]
            )
            if found is target and module != "__main__":
                self._imports[f"from {module} import {path.partition('.')[0]}"] = None
                return str(path)
        if not name.isidentifier() or _uses_enclosing_scope(target):
            raise _Unspeakable
        return self._loaded(name, target)

    def _loaded(self, name: str, target: Any) -> str:
        """From a script, which an import would run."""
        is_code = inspect.isclass(target) or inspect.isfunction(target)
        is_enum = isinstance(target, enum.EnumMeta)
        if not is_code or is_enum or (definition := definition_of(target)) is None:
            raise _Unspeakable
        if not definition.path.endswith(".py"):
            raise _Unspeakable
        self._imports["from pathlib import Path"] = None
        self._imports["from gradlint.runtime.repro import load"] = None
        return f"load({name!r}, path=Path({definition.path!r}))"


def _uses_enclosing_scope(target: Any) -> bool:
    members = [getattr(target, name) for name in vars(target)] if inspect.isclass(target) else []
    codes = [each.__code__ for each in (target, *members) if inspect.isfunction(each)]
    return any(set(code.co_freevars) - {target.__name__, "__class__"} for code in codes)


def _laying_out(name: str, tensor: Tensor) -> Iterator[str]:
    if (tensor.is_contiguous() and not tensor.storage_offset()) or not tensor.numel():
        return
    shape, strides, offset = list(tensor.shape), list(tensor.stride()), tensor.storage_offset()
    if 0 in strides:
        first = ", ".join(":1" if stride == 0 else ":" for stride in strides)
        yield f"{name} = {name}[{first}].clone().expand({shape})"
        return
    stored = offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    view = f"{name}.new_zeros({stored}).as_strided({shape}, {strides}, {offset})"
    yield f"{name} = {view}.copy_({name})"


def _literal(value: Any, dtype: torch.dtype) -> str:
    """With the fewest digits that give the same number in the dtype."""
    if isinstance(value, list):
        return f"[{', '.join(_literal(each, dtype) for each in value)}]"
    if isinstance(value, complex):
        real = dtype.to_real()
        return f"complex({_literal(value.real, real)}, {_literal(value.imag, real)})"
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        return f"float({str(value)!r})"
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return repr(next(x for x in shorter if torch.tensor(x, dtype=dtype).item() == value))
