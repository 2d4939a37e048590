"""Any tensors, complex and sparse ones too, seen as one real vector; and random such vectors."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances

# A prime, so that the repeats of the pool line up with no tensor's rows.
_POOL_SIZE = 262_147
_CACHED_ELEMENTS = 1 << 16
_SAMPLE = 251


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


def in_memory(tensor: Tensor) -> Tensor:
    """As a vector in memory order, which is a view of any dense tensor."""
    if tensor.is_contiguous():
        return tensor.flatten()
    return tensor.permute(_in_memory_order(tensor)).reshape(-1)


def square_sum(tensor: Tensor) -> Tensor:
    """The sum of squares of a real float64 tensor, left on its device."""
    vector = in_memory(tensor)
    return torch.dot(vector, vector)


def inner(gradient: Tensor | None, direction: Tensor) -> float:
    """The change that `gradient` predicts along `direction`."""
    if gradient is None:
        return 0.0
    total = float(projection(gradient, direction))
    return total if math.isfinite(total) else float(projection(gradient, direction, masked=True))


def projection(gradient: Tensor | None, direction: Tensor, *, masked: bool = False) -> Tensor:
    """The same, left on the device. `masked` ignores NaN and Inf where the direction is zero."""
    if gradient is None:
        return torch.zeros((), dtype=torch.float64, device=direction.device)
    return _total(
        torch.dot(piece.masked_fill(other == 0, 0) if masked else piece, other)
        for piece, other in _pieces(*_aligned(gradient, direction))
    )


def sums_of_products(gradient: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of the elementwise products, and of their squares. `change` may be overwritten."""
    terms = (other.mul_(piece) for piece, other in _pieces(*_aligned(gradient, change)))
    sums, squares = zip(*((term.sum(), torch.dot(term, term)) for term in terms), strict=True)
    return _total(sums), _total(squares)


def _pieces(narrow: Tensor, wide: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Widened piece by piece, the copy stays in the processor's cache and needs no new pages."""
    if not narrow.is_cpu or narrow.numel() <= _CACHED_ELEMENTS:
        return iter([(narrow.double(), wide)])
    pieces = map(Tensor.double, narrow.split(_CACHED_ELEMENTS))
    return zip(pieces, wide.split(_CACHED_ELEMENTS), strict=True)


def _total(scalars: Iterable[Tensor]) -> Tensor:
    first, *rest = scalars
    return torch.stack([first, *rest]).sum() if rest else first


def _aligned(gradient: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Two real vectors in the same order, the second in float64."""
    is_strided = gradient.layout == direction.layout == torch.strided
    if not is_strided or gradient.is_complex() or direction.is_complex():
        return as_real(gradient), as_real(direction)
    if gradient.requires_grad or direction.requires_grad:
        gradient, direction = gradient.detach(), direction.detach()
    if gradient.shape == direction.shape and not direction.is_contiguous():
        # Walking both in the direction's memory order saves a copy of a transposed tensor.
        order = _in_memory_order(direction)
        gradient, direction = gradient.permute(order), direction.permute(order)
    return gradient.flatten(), direction.flatten().double()


@functools.cache
def _pool(device: torch.device) -> Tensor:
    """Random signs on magnitudes in [0.5, 1.5), so that no element goes unprobed."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(_POOL_SIZE, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
    return (draws + 0.5 * draws.sign()).repeat(2).to(device)


def release_pools() -> None:
    _pool.cache_clear()


def _pool_window(device: torch.device, seed: int, size: int = _POOL_SIZE) -> Tensor:
    start = (seed * 100_003 + seed * seed * 7_919) % _POOL_SIZE
    return _pool(device)[start : start + size]


def random_vector(size: int, device: torch.device, seed: int) -> Tensor:
    window = _pool_window(device, seed)
    if size <= _POOL_SIZE:
        return window[:size].clone()
    return window.repeat(-(-size // _POOL_SIZE))[:size]


def random_like(tensor: Tensor, seed: int) -> Tensor:
    """In the tensor's own memory order. It may be a view of the pool, so it must not be written."""
    if (size := tensor.numel()) <= _POOL_SIZE:
        return _shaped(_pool_window(tensor.device, seed, size), tensor)
    return _shaped(random_vector(size, tensor.device, seed), tensor)


def _shaped(vector: Tensor, like: Tensor) -> Tensor:
    if like.is_contiguous():
        return vector.view_as(like)
    order = _in_memory_order(like)
    shape = [like.shape[dimension] for dimension in order]
    return vector.view(shape).permute([order.index(d) for d in range(like.dim())])


def _in_memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def sample_of(tensor: Tensor) -> Tensor:
    """A copy of a few hundred elements from all over it. The odd stride lines up with few rows."""
    vector = in_memory(tensor)
    if (stride := vector.numel() // _SAMPLE | 1) > 1:
        vector = vector[::stride]
    return vector.to(torch.float64, copy=True)


class Scale(NamedTuple):
    """What a direction must know of its point."""

    typical: float
    """The median of the non-zero magnitudes, from a sample, and at most 1."""
    may_have_masks: bool


def survey(point: Tensor) -> Tensor:
    """What `scale_from` is to be given of a real tensor: all of a small one, and of any other a
    sample, padded with zeros, and then the extremes."""
    vector = in_memory(point)
    if vector.numel() < 2 * _SAMPLE:
        return sample_of(vector)
    extremes = torch.aminmax(vector if vector.itemsize > 1 else vector.float())
    sample = sample_of(vector)
    return torch.cat([sample, sample.new_zeros(2 * _SAMPLE - len(sample)), torch.stack(extremes)])


def scale_from(surveyed: list[float]) -> Scale:
    may_have_masks = not math.hypot(*surveyed) < tolerances.MASK
    sizes = map(abs, filter(None, surveyed[: 2 * _SAMPLE]))
    ordered = sorted(filter(lambda size: size > 0, sizes) if may_have_masks else sizes)
    return Scale(min(ordered[(len(ordered) - 1) // 2], 1.0) if ordered else 1.0, may_have_masks)


def random_direction(
    point: Tensor, seed: int, floor: float | None, scale: Scale | None = None
) -> Tensor:
    """A direction that moves each element in proportion to its own size plus `floor`.

    None asks for the tensor's typical magnitude. Masks of -inf or -1e9 are left where they are.
    Given its `scale`, nothing is read from the device.
    """
    is_plain = point.dtype is torch.float64 and not point.requires_grad
    values = in_memory(point) if is_plain else as_real(point.permute(_in_memory_order(point)))
    scale = scale or scale_from(survey(values).tolist())
    direction = values.abs()
    if scale.may_have_masks:
        is_mask = ~(direction < torch.where(direction.min() < 1e2, tolerances.MASK, torch.inf))
    _scatter(direction, scale.typical if floor is None else floor, seed)
    if scale.may_have_masks:
        direction.masked_fill_(is_mask, 0)
    if point.is_complex():
        direction = torch.view_as_complex(direction.view(-1, 2))
    return _shaped(direction, point)


def _scatter(sizes: Tensor, floor: float, seed: int) -> None:
    """Multiplies `sizes + floor` by a random vector, in place and in one pass."""
    rest = sizes.numel() % _POOL_SIZE
    if whole := sizes.numel() - rest:
        rows, sizes = sizes[:whole].view(-1, _POOL_SIZE), sizes[whole:]
        window = _pool_window(sizes.device, seed)
        torch.addcmul(window * floor, rows, window, out=rows)
    sizes.add_(floor).mul_(_pool_window(sizes.device, seed, rest))
