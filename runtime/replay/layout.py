"""Copies that keep a tensor's strides, gaps and overlaps: faults hide in contiguous copies."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_LARGEST_CONTEXT = 1 << 22


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, each once."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return tensor.numel() == 0
        expected *= size
    return True


def may_overlap(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride <= reach:
                return tensor.numel() > 0
            reach += stride * (size - 1)
    return False


def laid_out(values: Tensor, like: Tensor, *, with_context: bool = False) -> Tensor:
    """A new tensor that holds `values` in the layout of `like`.

    With context, it also lies at the same offset among the same neighbours, for code that
    addresses memory by itself.
    """
    if like.layout != torch.strided:
        like = like.coalesce() if like.layout == torch.sparse_coo else like
        return values.sparse_mask(like) if values.layout == torch.strided else values.clone()
    shape, strides, offset = like.shape, like.stride(), int(like.storage_offset())
    stored = like.untyped_storage().nbytes() // like.element_size()
    if with_context and like.numel() and stored <= max(_LARGEST_CONTEXT, 4 * like.numel()):
        if stored == like.numel() and is_dense(like):
            memory = values.new_empty(stored)
        else:
            memory = like.as_strided((stored,), (1,), 0).to(values.dtype, copy=True)
        copy = values.new_empty(0).set_(memory.untyped_storage(), offset, shape, strides)
    else:
        copy = torch.empty_strided(shape, strides, dtype=values.dtype, device=values.device)
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
    copy[once].copy_(values[once])
    return copy


class _Intermediate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        geometry = (leaf.storage_offset(), leaf.shape, leaf.stride())
        return leaf.new_empty(0).set_(leaf.untyped_storage(), *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def as_intermediate(leaf: Tensor) -> Tensor:
    """The same memory as a result of the graph, which unlike a leaf may be written to."""
    intermediate: Tensor = _Intermediate.apply(leaf)  # type: ignore[no-untyped-call]
    return intermediate
