"""The parts of an input, and the incoming gradients, that are measured by themselves."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.differentiable import Differentiable
from gradlint.runtime.numerics.judgement import Judgement
from gradlint.runtime.numerics.vectors import norm

Slice = tuple[slice, ...]

FEW_OUTPUTS = 4
"""Fewer outputs give too few numbers for random incoming gradients to tell anything more."""
_MAX_SEPARATE_OUTPUTS = 8
_BLOCKS = 8


@dataclass(frozen=True)
class Region:
    where: str = ""
    elements: Slice = ()
    """The elements of the input that move."""
    outputs: slice | None = None
    cotangent: Tensor | None = None
    """The incoming gradient to use, in place of random ones."""
    is_promised: bool = True
    """Whether `verified` needs it resolved. The others can only fail."""
    is_faint: bool = False
    """Backward claims next to nothing here, as for a masked row."""

    @property
    def allowance(self) -> float:
        """The gap that passes."""
        return tolerances.LINE_GAP if self.cotangent is None else tolerances.RESOLUTION


def wholes(function: Differentiable, index: int) -> Iterator[Region]:
    """The whole input, for each output: a small one must not hide behind a large one."""
    sizes = function.output_sizes()
    if not 1 < len(sizes) <= _MAX_SEPARATE_OUTPUTS:
        yield Region()
        return
    for number, size in enumerate(sizes):
        if size:
            start = sum(sizes[:number])
            yield Region(f" by way of output {number}", outputs=slice(start, start + size))


def parts(function: Differentiable, index: int, whole: Judgement) -> Iterator[Region]:
    # An edge is so much smaller than the whole, and may be weaker than the rest, too.
    point = function.points[index]
    reach = math.sqrt(max(point.numel() / max(point.shape[-1:], default=1), *point.shape, 1))
    if whole.resolutions.get(index, 1.0) * reach > tolerances.RESOLUTION / 4:
        yield from edges(function, index)
        yield from _interior(function, index)
    yield from _cotangents(function, whole)


def edges(function: Differentiable, index: int) -> Iterator[Region]:
    """The first and last index of each axis, and the first and last row: kernels go wrong there.

    Where backward claims nothing for one, as for padding, the nearest live one is taken too.
    """
    claim = function.claim(index).abs().square()
    for axis in _long_axes(claim):
        strength = _strength(claim, axis)
        live = (strength > tolerances.FAINT * strength.square().mean().sqrt()).nonzero().flatten()
        ends = {0, len(strength) - 1}
        for at in sorted(ends | {*live[:1].tolist(), *live[-1:].tolist()}):
            yield Region(_named(claim, axis, at), _slice(axis, at), is_faint=at not in live)
    if len(_long_axes(claim)) > 2:
        typical = float(claim.mean())
        for word, at in (("first", slice(0, 1)), ("last", slice(-1, None))):
            row = (at,) * (claim.dim() - 1)
            is_faint = float(claim[row].mean()) <= tolerances.FAINT**2 * typical
            yield Region(f" in its {word} row", row, is_faint=is_faint)


def _interior(function: Differentiable, index: int) -> Iterator[Region]:
    """The slices whose claim stands out. A loss says one number for each step, so for a loss
    the whole is also gone through in blocks."""
    claim = function.claim(index).abs().square()
    for axis in _long_axes(claim):
        strength = _strength(claim, axis)
        size, median = len(strength), float(strength.median())
        for at in sorted({int(strength.argmin()), int(strength.argmax())} - {0, size - 1}):
            if not median / 1.5 <= strength[at] <= 1.5 * median:
                yield Region(_named(claim, axis, at), _slice(axis, at), is_promised=False)
        length = -(-size // _BLOCKS)
        if sum(function.output_sizes()) < FEW_OUTPUTS:
            for start in range(0, size, length):
                stop = min(start + length, size)
                where = f" from index {start} to {stop - 1} of its axis {axis}"
                yield Region(where, _slice(axis, start, stop), is_promised=False)


def _cotangents(function: Differentiable, whole: Judgement) -> Iterator[Region]:
    """A random incoming gradient sees a term of rank one at 1/sqrt(n), and no small outputs.

    The terms that normalisations subtract lie along the ones and along the output itself.
    """
    centre = function.centre()
    if len(centre) < FEW_OUTPUTS:
        return
    values = centre.masked_fill(~(centre.abs() < tolerances.MASK), 0)
    candidates = {
        " for the incoming gradient of this step": function.real_cotangent,
        " for a constant incoming gradient": torch.ones_like(centre),
        " for an incoming gradient along its output": values,
        " where its output changes little": _equaliser(whole),
    }
    for where, cotangent in candidates.items():
        if cotangent is not None and 0 < norm(cotangent) < math.inf:
            yield Region(where, cotangent=cotangent / cotangent.abs().max(), is_promised=False)


def _equaliser(whole: Judgement) -> Tensor | None:
    """Weights under which no output counts for more than the median one."""
    if whole.comparison is None:
        return None
    slope = whole.comparison.measurement.slopes[0].abs()
    moving = slope[slope > 0]
    if (
        not len(moving)
        or norm(moving) < tolerances.WIDE_RANGE * moving.median() * len(moving) ** 0.5
    ):
        return None
    return slope.clamp(min=moving.median()).reciprocal()


def _long_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if size > 1]


def _strength(squares: Tensor, axis: int) -> Tensor:
    return squares.movedim(axis, 0).reshape(squares.shape[axis], -1).mean(1).sqrt()


def _slice(axis: int, start: int, stop: int | None = None) -> Slice:
    return (*[slice(None)] * axis, slice(start, stop or start + 1))


def _named(tensor: Tensor, axis: int, at: int) -> str:
    word = {0: "first", tensor.shape[axis] - 1: "last"}.get(at)
    noun = {1: ["element"], 2: ["row", "column"]}.get(tensor.dim())
    if noun is not None:
        return f" in its {word} {noun[axis]}" if word else f" in its {noun[axis]} {at}"
    return f" at {f'the {word} index' if word else f'index {at}'} of its axis {axis}"
