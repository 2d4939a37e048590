"""Any tensors, complex and sparse ones too, seen as one real vector; and random such vectors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances

# A prime, so that the repeats of the pool line up with no tensor's rows.
_POOL_SIZE = 262_147
_CACHED_ELEMENTS = 1 << 16


def as_real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.to(torch.float64).reshape(-1)


def in_float64(tensor: Tensor) -> Tensor:
    """Dense, in float64 or complex128."""
    return tensor.detach().to_dense().to(torch.complex128 if tensor.is_complex() else torch.float64)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return as_real(tensors[0])
    return torch.cat([as_real(tensor).to(tensors[0].device) for tensor in tensors])


def real_size(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def shaped_like(vector: Tensor, like: Tensor) -> Tensor:
    """The inverse of `as_real`."""
    if like.is_complex():
        vector = torch.view_as_complex(vector.reshape(-1, 2).clone())
    shaped = vector.reshape(like.shape).to(like.device, like.dtype)
    return shaped if like.layout == torch.strided else shaped.sparse_mask(like.detach())


def unflatten(vector: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    pieces = vector.split([real_size(like) for like in likes])
    return [shaped_like(piece, like) for piece, like in zip(pieces, likes, strict=True)]


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))


def inner(gradient: Tensor | None, direction: Tensor) -> float:
    """The change that `gradient` predicts along `direction`."""
    if gradient is None:
        return 0.0
    if gradient.layout == torch.strided and gradient.stride() == direction.stride():
        # Walking both in memory order saves two copies of a transposed tensor.
        order = _in_memory_order(gradient)
        gradient, direction = gradient.permute(order), direction.permute(order)
    is_plain = gradient.layout == torch.strided and not gradient.is_complex()
    first = gradient.detach().reshape(-1) if is_plain else as_real(gradient)
    second = as_real(direction)
    # Widened piece by piece, the copy stays in the cache and needs no new pages.
    length = _CACHED_ELEMENTS if first.is_cpu else max(len(first), 1)
    pairs = list(zip(first.split(length), second.split(length), strict=True))
    total = float(sum(torch.dot(piece.double(), other) for piece, other in pairs))
    if not math.isfinite(total):
        total = float(torch.dot(first.double().masked_fill(second == 0, 0), second))
    return total


@functools.cache
def _pool(device: torch.device) -> Tensor:
    """Random signs on magnitudes in [0.5, 1.5), so that no element goes unprobed."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(_POOL_SIZE, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
    return (draws + 0.5 * draws.sign()).repeat(2).to(device)


def release_pools() -> None:
    _pool.cache_clear()


def _pool_window(device: torch.device, seed: int) -> Tensor:
    start = (seed * 100_003 + seed * seed * 7_919) % _POOL_SIZE
    return _pool(device)[start : start + _POOL_SIZE]


def random_vector(size: int, device: torch.device, seed: int) -> Tensor:
    window = _pool_window(device, seed)
    if size <= _POOL_SIZE:
        return window[:size].clone()
    return window.repeat(-(-size // _POOL_SIZE))[:size]


def random_like(tensor: Tensor, seed: int) -> Tensor:
    """In the tensor's own memory order. It may be a view of the pool, so it must not be written."""
    order, size = _in_memory_order(tensor), tensor.numel()
    is_small = size <= _POOL_SIZE
    vector = (
        _pool_window(tensor.device, seed)[:size]
        if is_small
        else random_vector(size, tensor.device, seed)
    )
    return _shaped(vector, tensor, order)


def _shaped(vector: Tensor, like: Tensor, order: list[int]) -> Tensor:
    shape = [like.shape[dimension] for dimension in order]
    return vector.view(shape).permute([order.index(d) for d in range(like.dim())])


def _in_memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def sample_of(tensor: Tensor) -> Tensor:
    """A few hundred elements from all over the tensor. The odd stride lines up with few rows."""
    vector = tensor.permute(_in_memory_order(tensor)).reshape(-1)
    return vector[:: len(vector) // 251 | 1]


def typical_magnitude(vector: Tensor) -> float:
    """The median of the non-zero magnitudes, from a sample, and at most 1."""
    sample = sample_of(vector).abs()
    sample = sample[sample > 0]
    return min(float(sample.median()), 1.0) if len(sample) else 1.0


def random_direction(point: Tensor, seed: int, floor: float | None) -> Tensor:
    """A direction that moves each element in proportion to its own size plus `floor`.

    None asks for the tensor's typical magnitude. Masks of -inf or -1e9 are left where they are.
    """
    order = _in_memory_order(point)
    values = as_real(point.permute(order))
    typical = typical_magnitude(values)
    direction = values.abs()
    has_masks = len(values) > 0 and not float(direction.max()) < tolerances.MASK
    if has_masks:
        is_mask = ~(direction < (tolerances.MASK if float(direction.min()) < 1e2 else torch.inf))
    window = _pool_window(point.device, seed)
    for piece in direction.split(_POOL_SIZE):
        piece.add_(typical if floor is None else floor).mul_(window[: len(piece)])
    if has_masks:
        direction.masked_fill_(is_mask, 0)
    if point.is_complex():
        direction = torch.view_as_complex(direction.view(-1, 2))
    return _shaped(direction, point, order)
