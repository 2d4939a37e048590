"""Operations that work along named dimensions: scans, gathers, triangles and `einsum`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from gradlint.static.derive.tensor import (
    Misfit,
    OutOfReach,
    Shape,
    Tensor,
    as_int,
    as_shape,
    as_tensor,
    axis,
    element_count,
    offsets,
    strides,
)


def _positions(shape: Shape) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape))


def _long_axis(tensor: Tensor, dim: Any) -> int:
    """Nobody scans or flips a single number, and on one the operation would be an identity."""
    along = axis(dim, tensor.rank)
    if tensor.shape[along] == 1:
        raise Misfit
    return along


def _cumsum(x: Any, dim: Any) -> Tensor:
    tensor = as_tensor(x)
    along, data = _long_axis(tensor, dim), list(tensor.data)
    step = strides(tensor.shape)[along]
    for offset, position in enumerate(_positions(tensor.shape)):
        data[offset] += data[offset - step] if position[along] else 0
    return Tensor(tensor.shape, data)


def _flip(x: Any, *listed: Any, dims: Any = None) -> Tensor:
    tensor = as_tensor(x)
    steps, start = list(strides(tensor.shape)), 0
    for dim in {_long_axis(tensor, each) for each in as_shape(listed or [dims])}:
        start += steps[dim] * (tensor.shape[dim] - 1)
        steps[dim] *= -1
    order = offsets(tensor.shape, tuple(steps))
    return tensor._replace(data=[tensor.data[start + offset] for offset in order])


def _triangle(x: Any, keeps: Callable[[int], bool]) -> Tensor:
    tensor = as_tensor(x)
    pairs = zip(tensor.data, _positions(tensor.shape), strict=True)
    return tensor._replace(data=[number * keeps(at[-1] - at[-2]) for number, at in pairs])


def _indexed(tensor: Tensor, dim: Any, index: Tensor) -> list[int]:
    """The offset in `tensor` that each element of `index` points at."""
    along, steps = axis(dim, tensor.rank), strides(tensor.shape)
    others = [(*shape[:along], *shape[along + 1 :]) for shape in (tensor.shape, index.shape)]
    if index.is_mask or index.rank != tensor.rank or others[0] != others[1]:
        raise Misfit
    if any(number not in range(tensor.shape[along]) for number in index.data):
        raise Misfit
    starts = offsets(index.shape, (*steps[:along], 0, *steps[along + 1 :]))
    return [start + int(n) * steps[along] for start, n in zip(starts, index.data, strict=True)]


def _gather(x: Any, dim: Any, index: Any) -> Tensor:
    tensor, index = as_tensor(x), as_tensor(index)
    return Tensor(index.shape, [tensor.data[offset] for offset in _indexed(tensor, dim, index)])


def _scatter(x: Any, dim: Any, index: Any, src: Any, *, adds: bool = False) -> Tensor:
    tensor, index, source = as_tensor(x), as_tensor(index), as_tensor(src)
    targets, data = _indexed(tensor, dim, index), list(tensor.data)
    # Callers of a plain scatter see to it that no element is written twice.
    if (source.rank and source.shape != index.shape) or (
        not adds and len(set(targets)) < len(targets)
    ):
        raise Misfit
    for target, number in zip(targets, itertools.cycle(source.data)):
        data[target] = number + (data[target] if adds else 0)
    return Tensor(tensor.shape, data)


def _einsum(equation: Any, *operands: Any) -> Tensor:
    if "->" not in equation or "." in equation:
        raise OutOfReach
    left, output = equation.replace(" ", "").split("->")
    inputs = list(zip(left.split(","), map(as_tensor, operands), strict=True))
    sizes: dict[str, int] = {}
    for labels, tensor in inputs:
        # No trial has more than three dimensions.
        if len(labels) > 3:
            raise OutOfReach
        for label, size in zip(labels, tensor.shape, strict=True):
            if sizes.setdefault(label, size) != size:
                raise Misfit

    def walk(labels: str, shape: Shape) -> list[int]:
        pairs = list(zip(labels, strides(shape), strict=True))
        steps = tuple(sum(step for own, step in pairs if own == label) for label in sizes)
        return offsets(tuple(sizes.values()), steps)

    shape = tuple(sizes.get(label, 0) for label in output)
    data = [0.0] * element_count(shape)
    columns = [[t.data[offset] for offset in walk(labels, t.shape)] for labels, t in inputs]
    for target, *factors in zip(walk(output, shape), *columns, strict=True):
        data[target] += math.prod(factors)
    return Tensor(shape, data)


def _arange(*bounds: Any) -> Tensor:
    numbers = range(*map(as_int, bounds))
    return Tensor((element_count((len(numbers),)),), list(map(float, numbers)))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "cumsum": _cumsum,
    "flip": _flip,
    "tril": lambda x, diagonal=0: _triangle(x, lambda above: above <= diagonal),
    "triu": lambda x, diagonal=0: _triangle(x, lambda above: above >= diagonal),
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, src: _scatter(x, dim, index, src, adds=True),
    "einsum": _einsum,
    "arange": _arange,
}
