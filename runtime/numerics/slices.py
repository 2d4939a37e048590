"""Holds a tensor against its true values slice by slice, so that one wrong row is not lost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances

_SHORT = 16
"""The error of a slice with fewer elements is too much a matter of chance to go by."""


@dataclass(frozen=True)
class Excess:
    """An error and its allowance in one slice, both relative to the true values there."""

    where: str
    """As an index, such as `[:, 3]`. Empty for the whole tensor."""
    error: float
    allowed: float

    @property
    def ratio(self) -> float:
        return self.error / self.allowed


def worst_slice(
    found: Tensor, truth: Tensor, rounded: Sequence[Tensor], unit: float, least: float = 0.0
) -> Excess:
    """The whole tensor, unless some slice of it is much further beyond its allowance.

    `rounded` are right results that rounding has moved, `unit` is the least relative error to
    expect, and `least` the least size to measure against. All tensors are in double precision.
    """
    is_known = truth.isfinite()
    own = torch.zeros_like(truth.abs())
    for each in rounded:
        is_known &= each.isfinite()
        own = torch.maximum(own, (each - truth).abs())
    # Overflow that the reference shares is no fault, while an infinity that is meant must be there.
    is_lost = truth.isinf() & (found != truth)
    error = torch.where(is_known, (found - truth).abs(), torch.where(is_lost, math.inf, 0.0))
    error = error.nan_to_num(math.inf, math.inf)
    size, own = (torch.where(is_known, each, 0.0) for each in (truth.abs(), own))
    excesses = [_worst_along(axes, error, size, own, unit, least) for axes in _cuts(truth.dim())]
    whole, worst = excesses[0], max(excesses, key=lambda each: each.ratio)
    is_local = whole.ratio <= 1 or worst.error > 2 * whole.error or math.isinf(worst.error)
    return worst if worst.ratio > 1 and is_local else whole


def without_gathered_rounding(found: Tensor, truth: Tensor, unit: float) -> Tensor:
    """One element of a row may get the rounding of a sum over all of it, as a maximum's does.

    That is no excuse where it is the same element in most rows.
    """
    if truth.dim() == 0:
        return found
    rows, true = (each.reshape(-1, truth.shape[-1]) for each in (found, truth))
    error, at = (rows - true).abs().nan_to_num(math.inf, math.inf).max(1, keepdim=True)
    gathered = tolerances.REFERENCE_MARGIN * unit * true.abs().sum(1, keepdim=True)
    most = torch.minimum(gathered, tolerances.GATHERED * true.abs().amax(1, keepdim=True))
    is_column = at.flatten().bincount()[at] > max(len(rows) // 2, 2)
    is_excused = (error <= most) & ~is_column
    mended = torch.where(is_excused, true.gather(1, at), rows.gather(1, at))
    return rows.scatter(1, at, mended).view(truth.shape)


def _cuts(rank: int) -> Iterator[tuple[int, ...]]:
    """The axes that name a slice: none, each by itself, those of a row, and all."""
    every = tuple(range(rank))
    yield from dict.fromkeys([(), *((axis,) for axis in every), every[:-1], every])


def _worst_along(
    axes: tuple[int, ...], error: Tensor, size: Tensor, own: Tensor, unit: float, least: float
) -> Excess:
    shape = [error.shape[axis] for axis in axes]
    count = error.numel() // math.prod(shape)

    def by_slice(tensor: Tensor) -> Tensor:
        rows = tensor.movedim(axes, tuple(range(len(axes)))).reshape(-1, count)
        return rows.square().mean(1).sqrt()

    errors, sizes, owns = by_slice(error), by_slice(size), by_slice(own)
    if count < _SHORT:
        # What cancels by chance keeps the rounding of its terms, which are as large as its peers.
        sizes, owns = (
            torch.maximum(sizes, _peers(size, axes)),
            torch.maximum(owns, _peers(own, axes)),
        )
    sizes = sizes.clamp(min=max(_typical(sizes), least, torch.finfo(sizes.dtype).tiny))
    # The worst of many short slices lies far out, and rounding errors have long tails.
    margin = tolerances.REFERENCE_MARGIN * (1 + 2 / math.sqrt(count) + 7 / count)
    allowed = margin * torch.maximum(owns.clamp(min=float(owns.median())), unit * sizes)
    at = (errors / allowed).argmax()
    indices = dict(zip(axes, map(int, torch.unravel_index(at, shape)), strict=True)) if axes else {}
    places = [str(indices.get(axis, ":")) for axis in range(max(axes, default=-1) + 1)]
    where = f"[{', '.join(places)}]" if axes else ""
    return Excess(where, float(errors[at] / sizes[at]), float(allowed[at] / sizes[at]))


def _peers(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """For each slice, the size of the largest of the broad slices that it lies in."""
    squares = tensor.square()
    peers = squares.mean().expand([tensor.shape[axis] for axis in axes])
    if len(axes) > 1:
        peers = torch.zeros_like(peers)
        for position, axis in enumerate(axes):
            along = squares.movedim(axis, 0).flatten(1).mean(1)
            peers = torch.maximum(peers, along.view(-1, *[1] * (len(axes) - position - 1)))
    return peers.sqrt().reshape(-1)


def _typical(sizes: Tensor) -> float:
    present = sizes[sizes > 0]
    return float(present.median()) if len(present) else 0.0
