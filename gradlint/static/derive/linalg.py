"""Solvers and factorisations of tiny matrices, and of batches of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from gradlint.static.derive.axes import OPERATIONS as AXES
from gradlint.static.derive.products import matmul
from gradlint.static.derive.shapes import eye, transpose, unsqueeze
from gradlint.static.derive.tensor import (
    Misfit,
    OutOfReach,
    Tensor,
    as_int,
    as_tensor,
    expand,
    from_nested,
    joint_shape,
    pointwise,
)

Matrix = list[list[float]]
FACTORISATIONS = ("cholesky", "linalg.solve_triangular", "linalg.eigh", "linalg.svd", "svd")
_ASYMMETRY = 1e-4
"""Allowed in a symmetric matrix, so that finite differences can move one element at a time."""
_SINGULAR = 1e-9
_JACOBI_SWEEPS = 12
_SERIES_TERMS, _SQUARINGS = 12, 6


def _each_matrix(function: Callable[..., Any], *operands: Any) -> Tensor:
    tensors = [as_tensor(each) for each in operands]
    if any(each.rank < 2 for each in tensors):
        raise Misfit
    batch = joint_shape([each.shape[:-2] for each in tensors])

    def matrices(tensor: Tensor) -> list[Matrix]:
        (height, width), data = tensor.shape[-2:], expand(tensor, batch + tensor.shape[-2:]).data
        rows = [data[start : start + width] for start in range(0, len(data), width)]
        return [rows[start : start + height] for start in range(0, len(rows), height)]

    result = from_nested(list(map(function, *map(matrices, tensors))))
    return result._replace(shape=batch + result.shape[1:])


def _eliminated(a: Matrix, b: Matrix) -> tuple[Matrix, float]:
    """The solution of `a @ x = b`, and the determinant of `a`."""
    size, determinant = len(a), 1.0
    if len(a[0]) != size:
        raise Misfit
    rows = [left + right for left, right in zip(a, b, strict=True)]
    for column in range(size):
        best = max(range(column, size), key=lambda row: abs(rows[row][column]))
        rows[column], rows[best] = rows[best], rows[column]
        if abs(pivot := rows[column][column]) < _SINGULAR:
            raise Misfit
        determinant *= pivot if best == column else -pivot
        unit = [number / pivot for number in rows[column]]
        rows = [[n - row[column] * u for n, u in zip(row, unit, strict=True)] for row in rows]
        rows[column] = unit
    return [row[size:] for row in rows], determinant


def _solve(a: Any, b: Any) -> Tensor:
    if as_tensor(b).rank == 1 or b.shape == as_tensor(a).shape[:-1]:
        column = _solve_matrices(a, unsqueeze(b, -1))
        return column._replace(shape=column.shape[:-1])
    return _solve_matrices(a, b)


def _solve_matrices(a: Any, b: Any) -> Tensor:
    return _each_matrix(lambda left, right: _eliminated(left, right)[0], a, b)


def _inverse(a: Any) -> Tensor:
    return _solve_matrices(a, eye(as_tensor(a).shape[-1]))


def _det(a: Any) -> Tensor:
    return _each_matrix(lambda matrix: _eliminated(matrix, [[]] * len(matrix))[1], a)


def _slogdet(a: Any) -> tuple[Tensor, Tensor]:
    det = [_det(a)]
    return pointwise(lambda d: math.copysign(1, d), det), pointwise(lambda d: math.log(abs(d)), det)


def _mirrored(a: Any) -> Tensor:
    return transpose(a, -1, -2)


def _solve_triangular(a: Any, b: Any, *, upper: Any, left: Any = True) -> Tensor:
    triangle = AXES["triu" if upper else "tril"](a)
    if left:
        return _solve_matrices(triangle, b)
    return _mirrored(_solve_matrices(_mirrored(triangle), _mirrored(b)))


def _symmetric(a: Matrix) -> Matrix:
    """From the lower triangle, as torch reads it."""
    indices = range(len(a))
    if len(a[0]) != len(a) or any(
        abs(a[i][j] - a[j][i]) > _ASYMMETRY for i in indices for j in indices
    ):
        raise Misfit
    return [[a[max(i, j)][min(i, j)] for j in indices] for i in indices]


def _cholesky(a: Any, upper: Any = False) -> Tensor:
    def factor(matrix: Matrix) -> Matrix:
        rows = _symmetric(matrix)
        for i, j in itertools.product(range(len(rows)), repeat=2):
            rest = rows[i][j] - sum(rows[i][k] * rows[j][k] for k in range(j))
            rows[i][j] = 0.0 if j > i else math.sqrt(rest) if i == j else rest / rows[j][j]
        return rows

    return _mirrored(_each_matrix(factor, a)) if upper else _each_matrix(factor, a)


def _cholesky_solve(b: Any, factor: Any, upper: Any = False) -> Tensor:
    lower = AXES["tril"](_mirrored(factor) if upper else factor)
    return _solve_matrices(matmul(lower, _mirrored(lower)), b)


def _eigenpairs(matrix: Matrix) -> Matrix:
    """By Jacobi's rotations. Each row is an eigenvalue and then its vector, smallest first."""
    a, size = _symmetric(matrix), len(matrix)
    vectors = [[float(i == j) for j in range(size)] for i in range(size)]
    for _, (p, q) in itertools.product(
        range(_JACOBI_SWEEPS), itertools.combinations(range(size), 2)
    ):
        if abs(a[p][q]) > 1e-17 * (abs(a[p][p]) + abs(a[q][q])):
            gap = a[q][q] - a[p][p]
            angle = math.atan(2 * a[p][q] / gap) / 2 if gap else math.pi / 4
            cos, sin = math.cos(angle), math.sin(angle)
            for row in a:
                row[p], row[q] = cos * row[p] - sin * row[q], sin * row[p] + cos * row[q]
            for rows in (a, vectors):
                pairs = list(zip(rows[p], rows[q], strict=True))
                rows[p] = [cos * x - sin * y for x, y in pairs]
                rows[q] = [sin * x + cos * y for x, y in pairs]
    # A vector's sign is arbitrary, but must not jump between neighbouring points.
    signs = [math.copysign(1, max(vector, key=abs)) for vector in vectors]
    return sorted([a[i][i], *(signs[i] * n for n in vectors[i])] for i in range(size))


def _eigh(a: Any, UPLO: Any = "L") -> tuple[Tensor, Tensor]:
    pairs = _each_matrix(_eigenpairs, a if UPLO == "L" else _mirrored(a))
    values, vectors = AXES["split"](pairs, (1, pairs.shape[-2]), -1)
    return values._replace(shape=values.shape[:-1]), _mirrored(vectors)


def _svd(a: Any, full_matrices: Any = True) -> tuple[Tensor, Tensor, Tensor]:
    height, width = as_tensor(a).shape[-2:]
    if min(height, width) == 1 or (full_matrices and height != width):
        raise Misfit
    if height < width:
        right, values, left = _svd(_mirrored(a), False)
        return _mirrored(left), values, _mirrored(right)
    squares, right = (AXES["flip"](each, -1) for each in _eigh(matmul(_mirrored(a), a)))
    values = pointwise(math.sqrt, [squares])
    left = pointwise(lambda n, value: n / value, (matmul(a, right), unsqueeze(values, -2)))
    return left, values, _mirrored(right)


def _old_svd(a: Any, some: Any = True) -> tuple[Tensor, Tensor, Tensor]:
    left, values, right = _svd(a, not some)
    return left, values, _mirrored(right)


def _pinv(a: Any) -> Tensor:
    if as_tensor(a).shape[-2] < a.shape[-1]:
        return _mirrored(_pinv(_mirrored(a)))
    return _solve_matrices(matmul(_mirrored(a), a), _mirrored(a))


def _matrix_power(a: Any, n: Any) -> Tensor:
    if abs(as_int(n)) > 2**_SQUARINGS:
        raise OutOfReach("a large matrix power")
    base = _inverse(a) if n < 0 else as_tensor(a)
    return functools.reduce(matmul, [base] * abs(n), expand(eye(base.shape[-1]), base.shape))


def _matrix_exp(a: Any) -> Tensor:
    identity = result = _matrix_power(a, 0)
    for order in range(_SERIES_TERMS, 0, -1):
        operands = (identity, matmul(a, result), order * 2**_SQUARINGS)
        result = pointwise(lambda one, rest, divisor: one + rest / divisor, operands)
    for _ in range(_SQUARINGS):
        result = matmul(result, result)
    return result


OPERATIONS: dict[str, Callable[..., Any]] = {
    "inverse": _inverse,
    "det": _det,
    "logdet": lambda a: pointwise(math.log, [_det(a)]),
    "slogdet": _slogdet,
    "linalg.solve": _solve,
    "linalg.solve_triangular": _solve_triangular,
    "cholesky": _cholesky,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda a, upper=False: _cholesky_solve(eye(a.shape[-1]), a, upper),
    "linalg.eigh": _eigh,
    "linalg.eigvalsh": lambda a, UPLO="L": _eigh(a, UPLO)[0],
    "linalg.svd": _svd,
    "svd": _old_svd,
    "linalg.svdvals": lambda a: _svd(a, False)[1],
    "linalg.pinv": _pinv,
    "matrix_power": _matrix_power,
    "matrix_exp": _matrix_exp,
}
