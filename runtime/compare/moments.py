"""A few sums that stand for a tensor, so that values can be found again in another program.

The sums of a batch are the sums over its parts, however it is split over micro-batches or ranks.
All but `pattern` also survive a transpose or a reshape.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.internals.dispatch import outside_dispatch_modes

FLOAT32_STEP = torch.finfo(torch.float32).eps
_PATTERN_PERIOD = 4093
_PATTERN_SLACK = 4
"""Rounding errors average out in the other sums, but not in the pattern."""


class Moments(NamedTuple):
    size: int
    row: tuple[int, ...]
    """The shape without its first axis."""
    total: float
    absolute: float
    squares: float
    pattern: float
    """The sum with a fixed pseudo-random weight for each position in a row."""

    def plus(self, other: Moments) -> Moments:
        row = self.row if self.row == other.row else (-1,)
        sums = (own + others for own, others in zip(self[2:], other[2:], strict=True))
        return Moments(self.size + other.size, row, *sums)

    def times(self, factor: float) -> Moments:
        return self._replace(
            total=self.total * factor,
            absolute=self.absolute * abs(factor),
            squares=self.squares * factor * factor,
            pattern=self.pattern * factor,
        )

    def has_elements_of(self, other: Moments, tolerance: float) -> bool:
        """Whether the two tensors hold the same numbers, in any order."""
        size = max(self.absolute, other.absolute)
        return (
            abs(self.absolute - other.absolute) <= tolerance * size
            and abs(self.total - other.total) <= tolerance * size
            and math.isclose(self.squares, other.squares, rel_tol=2 * tolerance)
        )

    def is_close(self, other: Moments, tolerance: float) -> bool:
        """Tensors with rows of one shape must also hold their numbers in the same columns."""
        is_comparable = self.row == other.row != (-1,)
        return self.has_elements_of(other, tolerance) and (
            not is_comparable or self.has_pattern_of(other, tolerance)
        )

    def has_pattern_of(self, other: Moments, tolerance: float) -> bool:
        """Unlike the other tests, it also holds for moments that were added up over one tensor."""
        limit = _PATTERN_SLACK * tolerance * max(math.sqrt(self.squares), abs(self.pattern))
        return abs(self.pattern - other.pattern) <= limit


class PendingMoments(NamedTuple):
    """Sums that are still on their device, since reading each at once would stall it."""

    shape: tuple[int, ...]
    sums: Tensor


def rounding_step(dtype: torch.dtype) -> float:
    """Never finer than float32's, in which even float64 programs make their constants and data."""
    is_rounded = dtype.is_floating_point or dtype.is_complex
    return max(torch.finfo(dtype).eps, FLOAT32_STEP) if is_rounded else FLOAT32_STEP


def is_readable(tensor: Tensor) -> bool:
    """False for exotic tensors, and for those whose memory FSDP has freed."""
    if not internals.is_ordinary(tensor) or tensor.layout is not torch.strided:
        return False
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def start_measuring(tensor: Tensor) -> PendingMoments | None:
    tensor = internals.local_part(tensor)
    if not is_readable(tensor):
        return None
    with outside_dispatch_modes():
        plain = tensor.detach()
        plain = torch.view_as_real(plain.resolve_conj()) if plain.is_complex() else plain
        rows = plain.float().nan_to_num(0, 0, 0).clamp_(-1e15, 1e15)
        rows = rows.reshape(len(rows) if rows.dim() else 1, -1)
        columns = rows.sum(0)
        pattern = _pattern(rows.device).repeat(-(-len(columns) // _PATTERN_PERIOD))
        if not (plain.is_floating_point() or plain.dtype is torch.bool):
            rows *= 2 + rows.sin()  # Other labels would too often have the same sums.
        sums = [columns.sum(), rows.abs_().sum(), rows.square_().sum()]
        sums.append(columns.mul_(pattern[: len(columns)]).sum())
        return PendingMoments(tuple(tensor.shape), torch.stack(sums))


def finish_measuring(pending: Sequence[PendingMoments]) -> list[Moments]:
    """With one read for each device."""
    by_device = defaultdict(list)
    for each in pending:
        by_device[each.sums.device].append(each.sums)
    read = {device: iter(torch.stack(sums).tolist()) for device, sums in by_device.items()}
    return [
        Moments(math.prod(shape), shape[1:], *next(read[sums.device])) for shape, sums in pending
    ]


def norms_of(tensors: Mapping[int, Tensor | None]) -> dict[int, float]:
    """The norms of this rank's parts of the tensors. All are computed before the first is read."""
    parts = {key: internals.local_part(each) for key, each in tensors.items() if each is not None}
    with outside_dispatch_modes():
        norms = {
            key: part.detach().to(torch.promote_types(part.dtype, torch.float32)).norm()
            for key, part in parts.items()
            if is_readable(part)
        }
    return {key: float(norm) for key, norm in norms.items()}


def moments_of(tensor: Tensor) -> Moments | None:
    pending = start_measuring(tensor)
    return finish_measuring([pending])[0] if pending else None


@functools.cache
def _pattern(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_PATTERN_PERIOD, generator=generator, dtype=torch.float32, device="cpu").to(
        device
    )
