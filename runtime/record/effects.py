"""Which of its arguments a torch call writes to, or hands to code that torch cannot see."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gradlint.core import ops
from gradlint.runtime import internals
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.record.callee import Callee, Kind

EXPORTS = frozenset({"numpy", "__array__", "data_ptr", "__dlpack__", "__cuda_array_interface__"})

_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITE_FIRST = frozenset(
    {"__setitem__", "real=", "imag="} | {f"__i{operator}__" for operator in _AUGMENTED.split()}
)


def is_writing_collective(callee: Callee) -> bool:
    # `torch.scatter` is a namesake of one.
    return callee.short_name in ops.WRITING_COLLECTIVES and "distributed" in str(
        getattr(callee.run, "__module__", "")
    )


def written_by(callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    if callee.kind not in (Kind.BUILTIN, Kind.OPERATOR):
        return []
    name = callee.short_name
    if "::" in callee.name and (schema := internals.schema_of(callee.run)) is not None:
        given = dict(zip(callee.parameter_names, args, strict=False)) | dict(kwargs)
        return tensors_in([given.get(a.name) for a in schema.arguments if a.is_write])
    in_place = name.endswith("_") and not name.endswith("__") and name not in ops.KEEP_VALUES
    if in_place or is_writing_collective(callee) or name in _WRITE_FIRST or kwargs.get("inplace"):
        return tensors_in(args[0] if args else next(iter(kwargs.values()), None))
    return tensors_in(kwargs["out"]) if "out" in kwargs else []
