"""Tiny tensors of Python numbers: enough to evaluate a formula without torch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]
MAX_ELEMENTS = 2500


class Misfit(Exception):
    """The code cannot be meant for these shapes or values. The arguments, if any, are terms whose
    inputs bring that about, whatever the other inputs are."""


class OutOfReach(Exception):
    """The gradient cannot be derived. The message names what stands in the way."""


class Tensor(NamedTuple):
    shape: Shape
    data: list[float]
    is_mask: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, int | float):
        raise Misfit
    return Tensor((), [float(value)], isinstance(value, bool))


def from_nested(rows: Any) -> Tensor:
    """From a number, a tensor, or lists of either."""
    if type(rows) not in (tuple, list):
        return as_tensor(rows)
    parts = [from_nested(row) for row in rows]
    if len({part.shape for part in parts}) != 1:
        raise Misfit
    data = [number for part in parts for number in part.data]
    return Tensor((len(parts), *parts[0].shape), data, all(part.is_mask for part in parts))


def numbered(shape: Shape) -> Tensor:
    """Each element is its own offset, so a view of it shows where the view's elements lie."""
    return Tensor(shape, list(range(element_count(shape))))


def places(view: Tensor) -> list[int]:
    """The offsets in a view of a `numbered` tensor."""
    return list(map(int, view.data))


def taken(tensor: Tensor, shape: Shape, chosen: Sequence[int]) -> Tensor:
    return Tensor(shape, [tensor.data[offset] for offset in chosen], tensor.is_mask)


def filled(shape: Shape, value: float) -> Tensor:
    return Tensor(shape, [value] * element_count(shape))


def element_count(shape: Shape) -> int:
    if min(shape, default=1) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise Misfit
    return math.prod(shape)


def as_int(value: Any) -> int:
    if type(value) is not int:
        raise Misfit
    return value


def as_shape(sizes: Sequence[Any]) -> Shape:
    """From `(2, 3)` or `((2, 3),)`, as torch's functions accept both."""
    flat = sizes[0] if len(sizes) == 1 and type(sizes[0]) is tuple else sizes
    return tuple(map(as_int, flat))


def axis(dim: Any, rank: int) -> int:
    if not -rank <= as_int(dim) < rank:
        raise Misfit
    return int(dim) % rank


@functools.lru_cache(maxsize=4096)
def strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))


@functools.lru_cache(maxsize=4096)
def offsets(shape: Shape, steps: Shape) -> list[int]:
    """Where each element of a strided view lies, in row-major order."""
    element_count(shape)
    ranges = [
        [index * step for index in range(size)] for size, step in zip(shape, steps, strict=True)
    ]
    return [sum(point) for point in itertools.product(*ranges)]


@functools.lru_cache(maxsize=4096)
def broadcast_offsets(source: Shape, target: Shape) -> list[int]:
    padded = (1,) * (len(target) - len(source)) + source
    if len(padded) > len(target) or any(
        a not in (1, b) for a, b in zip(padded, target, strict=True)
    ):
        raise Misfit
    steps = tuple(step * (size > 1) for size, step in zip(padded, strides(padded), strict=True))
    return offsets(target, steps)


def joint_shape(shapes: Sequence[Shape]) -> Shape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(map(max, columns))[::-1]


def expand(tensor: Tensor, shape: Shape) -> Tensor:
    if tensor.shape == shape:
        return tensor
    return taken(tensor, shape, broadcast_offsets(tensor.shape, shape))


def sum_to(tensor: Tensor, shape: Shape) -> Tensor:
    """Undo broadcasting, as the autograd engine does with a gradient that is too large."""
    data = [0.0] * element_count(shape)
    for offset, number in zip(broadcast_offsets(shape, tensor.shape), tensor.data, strict=True):
        data[offset] += number
    return Tensor(shape, data)


def permute(tensor: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(tensor.rank)):
        raise Misfit
    shape, steps = (
        tuple(each[dim] for dim in order) for each in (tensor.shape, strides(tensor.shape))
    )
    return taken(tensor, shape, offsets(shape, steps))


def pointwise(
    function: Callable[..., float], operands: Sequence[Any], is_mask: bool = False
) -> Any:
    """Apply with broadcasting. Python numbers stay Python numbers, so sizes stay integers."""
    if Tensor not in map(type, operands) and all(isinstance(n, (int, float)) for n in operands):
        return _or_nan(function, *operands)
    tensors = [each if type(each) is Tensor else as_tensor(each) for each in operands]
    shape, spreads = _broadcast(*[tensor.shape for tensor in tensors])
    columns = [
        tensor.data if spread is None else [tensor.data[offset] for offset in spread]
        for tensor, spread in zip(tensors, spreads, strict=True)
    ]
    try:
        data = list(map(function, *columns))
    except (ArithmeticError, ValueError):
        data = list(map(functools.partial(_or_nan, function), *columns))
    return Tensor(shape, data, is_mask)


@functools.lru_cache(maxsize=4096)
def _broadcast(*shapes: Shape) -> tuple[Shape, list[list[int] | None]]:
    """The joint shape, and where its elements lie in each operand that has another."""
    joint = joint_shape(shapes)
    return joint, [None if each == joint else broadcast_offsets(each, joint) for each in shapes]


def _or_nan(function: Callable[..., float], *numbers: float) -> float:
    try:
        return function(*numbers)
    except (ArithmeticError, ValueError):
        return math.nan
