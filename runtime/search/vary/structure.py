"""Gives a tensor other sizes, and keeps what a caller may have been careful to give it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.core.domains import OF_MATRICES
from gradlint.runtime.domains import DOMAINS, move_into, rounding_of
from gradlint.runtime.internals.dtypes import is_inexact
from gradlint.runtime.numerics.vectors import random_vector

NORMALISED = ("sums-to-one", "unit-norm")
_JITTER = 0.05
_LONGEST_UNIQUE = 1 << 16


def resized(tensor: Tensor, axes: Sequence[int], old: int, new: int) -> Tensor | None:
    """`axes` go from size `old` to `new`. None if the structure of the values cannot be kept."""
    if not axes and (is_inexact(tensor) or tensor.dtype is torch.bool):
        return tensor
    result = tensor.cpu()
    for axis in axes:
        result = _grown(result, axis, new) if new > old else result.narrow(axis, 0, new)
    if is_inexact(tensor):
        kept = _in_domains(tensor.cpu(), result)
    elif tensor.dtype is torch.bool:
        kept = _as_mask(tensor.cpu(), result)
    else:
        kept = _as_indices(tensor.cpu(), result, old, new)
    if kept is None:
        return None
    for axis in axes:
        if _is_sorted(tensor, axis):
            kept = kept.sort(axis).values
        elif _is_sorted(tensor.flip(axis), axis):
            kept = kept.sort(axis, descending=True).values
    return _in_order_of(tensor, kept)


def is_normalised(tensor: Tensor) -> bool:
    """Along any axis, as probabilities, their logarithms or unit vectors."""
    is_dense = tensor.layout == torch.strided
    axes = range(tensor.dim()) if is_dense and tensor.is_floating_point() else ()
    return any(_norms_along(tensor, axis) or _is_log_normalised(tensor, axis) for axis in axes)


def is_special_matrix(tensor: Tensor) -> bool:
    is_matrix = tensor.dim() >= 2 and min(tensor.shape[-2:]) > 1
    return is_matrix and any(DOMAINS[name].contains(tensor) for name in OF_MATRICES)


def _in_order_of(like: Tensor, values: Tensor) -> Tensor:
    """A dense tensor whose axes lie in memory as those of `like` do."""
    is_plain = like.is_contiguous() or 0 in like.stride()
    order = sorted(range(like.dim()), key=lambda axis: 0 if is_plain else -like.stride()[axis])
    memory = values.permute(order).to(like.device).clone(memory_format=torch.contiguous_format)
    return memory.permute([order.index(axis) for axis in range(like.dim())]).detach()


def _grown(tensor: Tensor, axis: int, size: int) -> Tensor:
    """New slices blend old ones, alike in every tensor, so that order between tensors lasts."""
    old, rows = tensor.shape[axis], tensor.movedim(axis, -1)
    places = torch.arange(size - old, device="cpu")
    added = rows[..., places % old]
    if tensor.is_complex() or (tensor.is_floating_point() and not _is_discrete(tensor)):
        other = rows[..., (places + 1 + places // old) % old]
        weights = random_vector(len(places), tensor.device, seed=40).abs() / 3
        noise = random_vector(added.numel(), tensor.device, seed=41).view(added.shape)
        blend = (added + weights * (other - added)) * (1 + _JITTER * noise)
        if tensor.is_floating_point() and tensor.numel() > 1:
            blend = blend.clamp(float(tensor.min()), float(tensor.max()))
        is_free = (added != 0) & blend.isfinite()
        added = torch.where(is_free, blend.to(tensor.dtype), added)
    return torch.cat([rows, added], -1).movedim(-1, axis)


def _is_discrete(tensor: Tensor) -> bool:
    """A mask or a count, kept as floats."""
    return bool((tensor == tensor.round()).all())


def _in_domains(original: Tensor, values: Tensor) -> Tensor | None:
    if not original.numel() or bool((original == original.flatten()[0]).all()):
        return values
    is_matrix = original.dim() >= 2 and min(original.shape[-2:]) > 1
    names = [name for name in OF_MATRICES if is_matrix and DOMAINS[name].contains(original)]
    moved = move_into(names, values) if names else values
    for axis in range(original.dim()):
        if moved is not None and (norms := _norms_along(original, axis)):
            moved = move_into(norms[:1], moved.movedim(axis, -1))
            moved = None if moved is None else moved.movedim(-1, axis)
        elif moved is not None and _is_log_normalised(original, axis):
            moved = moved.log_softmax(axis)
    return moved


def _norms_along(tensor: Tensor, axis: int) -> list[str]:
    rows = tensor.movedim(axis, -1)
    return [name for name in NORMALISED if rows.shape[-1] > 1 and DOMAINS[name].contains(rows)]


def _is_log_normalised(tensor: Tensor, axis: int) -> bool:
    if tensor.is_complex() or tensor.shape[axis] < 2:
        return False
    return bool((tensor.double().logsumexp(axis).abs() <= rounding_of(tensor.dtype)).all())


def _is_sorted(tensor: Tensor, axis: int) -> bool:
    if tensor.is_complex() or tensor.shape[axis] < 3:
        return False
    steps = tensor.cpu().double().diff(dim=axis)
    return bool((steps >= 0).all() and steps.any())


def _as_mask(original: Tensor, values: Tensor) -> Tensor:
    if original.dim() < 2 or min(original.shape[-2:]) < 2:
        return values
    for side, offset in ((torch.tril, 0), (torch.triu, 0), (torch.tril, -1), (torch.triu, 1)):
        if torch.equal(original, side(torch.ones_like(original), offset)):
            return side(torch.ones_like(values), offset)
    return values


def _as_indices(original: Tensor, values: Tensor, old: int, new: int) -> Tensor | None:
    """Integers that fit the axis may index it, or be lengths along it. Negative ones are marks."""
    if not original.numel() or original.dtype not in (torch.int64, torch.int32, torch.int16):
        return values
    top = int(original.max())
    if top == old:
        return torch.where(values == old, new, values.clamp(max=new))
    bound = top + 1 if top > old else new if top + 1 == old else min(top + 1, new)
    values = torch.where(values >= bound, values % max(bound, 1), values)
    if not _has_unique_rows(original):
        return values
    if values.shape[-1] > bound or values.numel() > _LONGEST_UNIQUE:
        return None
    rows = [_without_repeats(row, bound) for row in values.reshape(-1, values.shape[-1]).tolist()]
    return values.new_tensor(rows).view(values.shape)


def _has_unique_rows(tensor: Tensor) -> bool:
    """Unless there are too few values for that to be more than chance."""
    if tensor.dim() == 0 or tensor.shape[-1] < 3 or int(tensor.min()) < 0:
        return False
    return bool(tensor.sort(-1).values.diff(dim=-1).all())


def _without_repeats(row: list[int], bound: int) -> list[int]:
    kept = dict.fromkeys(row)
    unused = (value for value in range(bound) if value not in kept)
    return [*kept, *(next(unused) for _ in range(len(row) - len(kept)))]
