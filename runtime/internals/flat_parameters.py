"""The private layout of the first FSDP, which joins many parameters into one flat tensor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module


class FlatSlot(NamedTuple):
    """Where one of the original parameters lies in this rank's shard of the flat one."""

    module: Module
    name: str
    shape: tuple[int, ...]
    in_shard: slice
    first_element: int
    """The flat index, in the original parameter, of the first element that this rank holds."""
    original: Tensor | None
    """The parameter itself, under `use_orig_params`."""


def flat_parameter_of(module: Module) -> Any:
    """None unless FSDP wraps the module."""
    return getattr(vars(module).get("_handle"), "flat_param", None)


def slots_of(flat: Any) -> Iterator[FlatSlot]:
    originals = flat._params or [None] * len(flat._shapes)
    for info, shape, shard, original in zip(
        flat._param_infos, flat._shapes, flat._shard_param_infos, originals, strict=True
    ):
        start = shard.offset_in_shard or 0
        in_shard = slice(start, start + (shard.numel_in_shard or 0))
        first = shard.intra_param_start_idx or 0
        yield FlatSlot(info.module, info.param_name, tuple(shape), in_shard, first, original)
