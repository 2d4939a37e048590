"""Variants in the values of tensors: away from where training starts, and into other branches.

A tensor keeps what its caller may have been careful to give it. Only one that is a leaf, or that
weights can scale at will, changes in size; and none that is normalised does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradlint.core.names import listed
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.arguments import Arguments
from gradlint.runtime.replay.coverage import Coverage, is_guard
from gradlint.runtime.replay.layout import laid_out, may_overlap
from gradlint.runtime.search.vary import structure
from gradlint.runtime.search.vary.variant import OfGradients, OfValues

_DRIFT = 0.25
"""How far training moves a weight that starts at zero or one."""
_SMALL = 0.25
"""A tensor with a smaller root mean square has yet to leave the linear part of most functions."""
_LARGE = 6.0
_LONG_PERMUTATION = 8
"""So many indices are no permutation by chance."""


def generic(call: Call, real: Arguments, *, may_grow: Callable[[], bool]) -> Iterator[OfValues]:
    """The inputs that stand at special values, moved to ordinary ones: each, and then all."""
    moved = {}
    for index, tensor in _floats(call, real).items():
        if (other := _trained(call, index, tensor)) is not None:
            moved[index] = other
        elif 0 < _size(tensor) < _SMALL and _can_scale(call, index, tensor) and may_grow():
            moved[index] = tensor / _size(tensor)
    for group in [*((index,) for index in moved), *[tuple(moved)] * (len(moved) > 1)]:
        names = listed([f"`{call.input_name(index)}`" for index in group])
        changes = {index: moved[index] for index in group}
        yield _variant(real, changes, f"{names} moved from where training starts")


def series(call: Call, real: Arguments, coverage: Coverage) -> Iterator[Iterator[OfValues]]:
    floats = _floats(call, real)
    free = {index: each for index, each in floats.items() if _can_scale(call, index, each)}
    for index, tensor in free.items():
        yield _magnitudes(call, real, index, coverage)
        if not structure.is_special_matrix(tensor):
            yield _past_thresholds(call, real, index, coverage)
    for index, tensor in real.tensors.items():
        if tensor.layout == torch.strided and tensor.numel() > 1 and not may_overlap(tensor):
            if tensor.dtype is torch.bool:
                yield _masks(call, real, index)
            elif tensor.dtype in (torch.int64, torch.int32):
                yield _indices(call, real, index, coverage)
    if free and all(each.dtype in (torch.float32, torch.float64) for each in floats.values()):
        changes = {index: _complex(each) for index, each in floats.items()}
        yield iter([_variant(real, changes, "complex inputs", not coverage.conjugates_reals)])


def gradients(call: Call, real: Arguments) -> Iterator[OfGradients]:
    """Each floating-point input that needs no gradient in the real call, with one."""
    for index, tensor in real.tensors.items():
        is_constant = not call.inputs[index].requires_grad and not call.inputs[index].written
        if is_constant and tensor.is_floating_point() and len(tensor.to_dense().unique()) > 2:
            change = f"`{call.input_name(index)}` needing a gradient"
            yield OfGradients(real.with_gradient(index), change)


def _floats(call: Call, real: Arguments) -> dict[int, Tensor]:
    return {
        index: tensor
        for index, tensor in real.tensors.items()
        if index in call.differentiable and tensor.is_floating_point() and tensor.numel()
        if tensor.layout == torch.strided and tensor.isfinite().all() and not may_overlap(tensor)
    }


def _can_scale(call: Call, index: int, tensor: Tensor) -> bool:
    return call.inputs[index].is_unbounded and not structure.is_normalised(tensor)


def _size(tensor: Tensor) -> float:
    return float(tensor.double().square().mean().sqrt())


def _noise(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator, device="cpu").to(like.device, like.dtype)


def _trained(call: Call, index: int, tensor: Tensor) -> Tensor | None:
    """For zeros and ones, and for a weight that starts as the identity or as one constant."""
    levels = tensor.abs().unique()
    is_zeros_or_ones = len(levels) == 1 and float(tensor.flatten()[0]) in (0, 1)
    is_patterned = tensor.numel() > 2 and len(levels) <= 1 + (float(levels[0]) == 0)
    if not (is_zeros_or_ones or (is_patterned and call.inputs[index].is_weight)):
        return None
    # Away from zero, and by less than the diagonal, so that signs and inverses last.
    drift = (
        _DRIFT * _noise(tensor, 11).abs() / (math.sqrt(tensor.shape[-1]) if levels[1:].any() else 1)
    )
    return tensor + torch.where(tensor < 0, -drift, drift)


def _magnitudes(call: Call, real: Arguments, index: int, coverage: Coverage) -> Iterator[OfValues]:
    """Built-ins such as `softplus` have thresholds that no code shows."""
    tensor, name = real.tensors[index], call.input_name(index)
    if not coverage.iterates and 0 < (size := _size(tensor)) < _LARGE / 2:
        for target in (_LARGE, _LARGE**2):
            change = f"`{name}` at values around {target:g}"
            yield _variant(real, {index: tensor * (target / size)}, change, target > _LARGE)
    # Comparisons only: a clamp to a small number is a guard, and a series is a branch of its own.
    for test, side in coverage.one_sided():
        threshold = coverage.thresholds.get(test, 0.0)
        if not (side or test.is_bound) and 1e-6 <= threshold < _SMALL and _size(tensor):
            for target in (threshold / 4, math.sqrt(threshold) / 4):
                change = f"`{name}` at values around {target:.1g}"
                yield _variant(real, {index: tensor * (target / _size(tensor))}, change, True)


def _past_thresholds(
    call: Call, real: Arguments, index: int, coverage: Coverage
) -> Iterator[OfValues]:
    """Every other element on the far side of a number that forward or backward tests for."""
    tensor, tried = real.tensors[index], set()
    is_chosen = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape) % 2 == 0
    for test, is_above in coverage.one_sided():
        threshold = coverage.thresholds.get(test)
        if threshold is None or is_guard(threshold):
            continue
        # What is tested may be the input, its size or its negative, or lie a little off it.
        beyond = (1 + abs(threshold) / 4) * (0.5 + _noise(tensor, 12).abs())
        for sign in (1, -1):
            if (place := (sign * threshold, is_above == (sign > 0))) not in tried:
                tried.add(place)
                far = sign * (threshold + (beyond if is_above else -beyond))
                side = "above" if place[1] else "below"
                change = f"`{call.input_name(index)}` {side} {place[0] + 0.0:g}"
                yield _variant(real, {index: torch.where(is_chosen, far, tensor)}, change, True)


def _masks(call: Call, real: Arguments, index: int) -> Iterator[OfValues]:
    """A mask that is all true or all false hides a backward that forgets it."""
    if len((mask := real.tensors[index]).unique()) == 1 and mask.shape[-1] > 1:
        mixed = mask.clone()
        mixed[..., -1] = ~mask[..., -1]
        yield _variant(real, {index: mixed}, f"`{call.input_name(index)}` partly true")


def _indices(call: Call, real: Arguments, index: int, coverage: Coverage) -> Iterator[OfValues]:
    tensor, name = real.tensors[index], call.input_name(index)
    flat = tensor.flatten()
    marks = {each for each in call.options if type(each) is int and each < -tensor.dim() - 4}
    for sentinel in sorted((coverage.sentinels | marks) - set(flat.tolist())):
        marked = torch.cat([flat[:-1], flat.new_tensor([sentinel])]).view(tensor.shape)
        yield _variant(real, {index: marked}, f"a {sentinel} in `{name}`")
    if len(flat) > 2 and bool((flat.diff() >= 0).all()):
        return  # Offsets and segment numbers must stay in order.
    is_distinct = len(flat.unique()) == len(flat)
    is_permutation = is_distinct and int(flat.max()) < len(flat) and int(flat.min()) == 0
    if is_permutation:  # A short one is often its own inverse.
        cycle = flat.sort().values.roll(1).view(tensor.shape)
        yield _variant(real, {index: cycle}, f"`{name}` in another order")
    is_meant = is_permutation and len(flat) >= _LONG_PERMUTATION
    if is_distinct and not (is_meant or coverage.writes_by_index):
        repeated = torch.cat([flat[:-1], flat[-2:-1]]).view(tensor.shape)
        yield _variant(real, {index: repeated}, f"a repeated index in `{name}`")


def _complex(tensor: Tensor) -> Tensor:
    return torch.complex(tensor, _size(tensor) * _noise(tensor, 13))


def _variant(
    real: Arguments, changes: dict[int, Tensor], change: str, must_reach_more: bool = False
) -> OfValues:
    laid = {index: laid_out(each, real.tensors[index]) for index, each in changes.items()}
    return OfValues(real.with_tensors(laid), change, tuple(changes), must_reach_more)
