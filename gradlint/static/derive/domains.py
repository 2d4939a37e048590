"""Declared domains, on tiny tensors: points inside them, and the part of a gradient that counts."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradlint.static.derive.shapes import transpose
from gradlint.static.derive.tensor import Misfit, Tensor, pointwise

_ROUNDS = 60
"""How often a value is projected onto each of several domains in turn."""


def moved_into(names: Sequence[str], tensor: Tensor) -> Tensor:
    """Raises Misfit for a shape that cannot lie in them."""
    for name in _in_turn(names):
        tensor = _moved(name, tensor)
    return tensor


def along(names: Sequence[str], point: Tensor, gradient: list[float]) -> list[float]:
    """Without what it says of moves that leave the domains."""
    for name in _in_turn(names):
        gradient = _along(name, point, Tensor(point.shape, gradient))
    return gradient


def _in_turn(names: Sequence[str]) -> list[str]:
    return list(names) * (_ROUNDS if len(names) > 1 else 1)


def _moved(name: str, tensor: Tensor) -> Tensor:
    if name == "positive":
        return tensor._replace(data=list(map(abs, tensor.data)))
    if name.endswith("triangular"):
        return tensor._replace(data=_triangle(name, tensor))
    if name in ("unit-norm", "sums-to-one"):
        data = []
        for row in _rows(tensor):
            row = row if name == "unit-norm" else list(map(abs, row))
            if not (size := math.hypot(*row) if name == "unit-norm" else sum(row)):
                raise Misfit
            data += [number / size for number in row]
        return Tensor(tensor.shape, data)
    symmetric: Tensor = pointwise(max, (tensor, _transposed(tensor)), tensor.is_mask)
    if name == "symmetric":
        return symmetric
    # A dominant diagonal makes it definite.
    rows = _rows(symmetric)
    for number, row in enumerate(rows):
        row[number % len(row)] = 0.0
        row[number % len(row)] = sum(map(abs, row)) + 0.5
    return Tensor(tensor.shape, [number for row in rows for number in row])


def _along(name: str, point: Tensor, gradient: Tensor) -> list[float]:
    if name == "positive":
        return gradient.data
    if name.endswith("triangular"):
        return _triangle(name, gradient)
    if name in ("symmetric", "positive-definite"):
        return [(a + b) / 2 for a, b in zip(gradient.data, _transposed(gradient).data, strict=True)]
    data = []
    for at, row in zip(_rows(point), _rows(gradient), strict=True):
        normal = at if name == "unit-norm" else [len(row) ** -0.5] * len(row)
        height = sum(n * g for n, g in zip(normal, row, strict=True))
        data += [g - height * n for n, g in zip(normal, row, strict=True)]
    return data


def _rows(tensor: Tensor) -> list[list[float]]:
    if not tensor.rank or (length := tensor.shape[-1]) < 2:
        raise Misfit
    return [tensor.data[start : start + length] for start in range(0, len(tensor.data), length)]


def _transposed(tensor: Tensor) -> Tensor:
    if tensor.rank < 2 or tensor.shape[-1] != tensor.shape[-2]:
        raise Misfit
    return transpose(tensor, -1, -2)


def _triangle(name: str, tensor: Tensor) -> list[float]:
    if tensor.rank < 2:
        raise Misfit
    sign, height = 1 if name.startswith("lower") else -1, tensor.shape[-2]
    return [
        number if sign * (index % height - column) >= 0 else 0.0
        for index, row in enumerate(_rows(tensor))
        for column, number in enumerate(row)
    ]
