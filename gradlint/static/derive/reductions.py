"""Reductions and matrix products."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from gradlint.static.derive.elementwise import OPERATIONS as ELEMENTWISE
from gradlint.static.derive.shapes import one_hot, transpose, unsqueeze
from gradlint.static.derive.tensor import (
    Misfit,
    OutOfReach,
    Tensor,
    as_tensor,
    axis,
    broadcast_offsets,
    pointwise,
)


def _reduce(
    combine: Callable[[list[float]], float], x: Any, dim: Any = None, keepdim: Any = False
) -> Tensor:
    tensor = as_tensor(x)
    listed = range(tensor.rank) if dim is None else dim if type(dim) is tuple else (dim,)
    dims = {axis(each, tensor.rank) for each in listed}
    kept = tuple(1 if index in dims else size for index, size in enumerate(tensor.shape))
    # Nobody reduces a single number, and on one a missing 1/N would go unnoticed.
    if kept == tensor.shape:
        raise Misfit
    groups: list[list[float]] = [[] for _ in range(math.prod(kept))]
    for offset, number in zip(broadcast_offsets(kept, tensor.shape), tensor.data, strict=True):
        groups[offset].append(number)
    shape = kept if keepdim else tuple(s for index, s in enumerate(kept) if index not in dims)
    return Tensor(shape, [combine(group) for group in groups])


def _mean(numbers: list[float]) -> float:
    return sum(numbers) / len(numbers)


def _logsumexp(numbers: list[float]) -> float:
    top = max(numbers)
    return top + math.log(sum(math.exp(number - top) for number in numbers))


def _var(
    x: Any, dim: Any = None, unbiased: Any = True, keepdim: Any = False, correction: Any = None
) -> Tensor:
    lost = int(bool(unbiased)) if correction is None else correction

    def variance(numbers: list[float]) -> float:
        mean = _mean(numbers)
        return float(sum((number - mean) ** 2 for number in numbers) / (len(numbers) - lost))

    return _reduce(variance, x, dim, keepdim)


def _norm(x: Any, p: Any = 2, dim: Any = None, keepdim: Any = False) -> Tensor:
    if p not in (1, 2):
        raise OutOfReach
    return _reduce(lambda numbers: sum(abs(n) ** p for n in numbers) ** (1 / p), x, dim, keepdim)


def _extreme(pick: Callable[..., float], x: Any, *others: Any) -> Any:
    """`max` and `min`, but for their form that returns indices too."""
    if not others:
        return _reduce(pick, x)
    if not isinstance(others[0], Tensor):
        raise OutOfReach
    return pointwise(pick, (x, *others))


def _log_softmax(x: Any, dim: Any) -> Any:
    return pointwise(operator.sub, (x, _reduce(_logsumexp, x, dim, keepdim=True)))


def _reduced(losses: Tensor, reduction: Any) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise OutOfReach
    return losses if reduction == "none" else _reduce(sum if reduction == "sum" else _mean, losses)


def _cross_entropy(logits: Any, target: Any, *, reduction: Any = "mean") -> Tensor:
    if as_tensor(logits).rank != 2:
        raise Misfit
    weights = one_hot(target, logits.shape[1]) if as_tensor(target).rank == 1 else target
    if as_tensor(weights).shape != logits.shape:
        raise Misfit
    terms = pointwise(lambda weight, log: -weight * log, (weights, _log_softmax(logits, 1)))
    return _reduced(_reduce(sum, terms, 1), reduction)


def _mse_loss(x: Any, target: Any, *, reduction: Any = "mean") -> Tensor:
    return _reduced(as_tensor(pointwise(lambda a, b: (a - b) ** 2, (x, target))), reduction)


def _matmul(a: Any, b: Any, rank: int | None = None) -> Tensor:
    left, right = as_tensor(a), as_tensor(b)
    if not left.rank or not right.rank or (rank and {left.rank, right.rank} != {rank}):
        raise Misfit
    if left.shape[-1] != right.shape[-min(right.rank, 2)]:
        raise Misfit
    if right.rank == 1:
        return _reduce(sum, pointwise(operator.mul, (left, right)), -1)
    right = right if left.rank == 1 else unsqueeze(right, -3)
    return _reduce(sum, pointwise(operator.mul, (unsqueeze(left, -1), right)), -2)


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    product = _matmul(x, transpose(weight, 0, 1))
    return product if bias is None else pointwise(operator.add, (product, bias))


def _outer(a: Any, b: Any) -> Any:
    if as_tensor(a).rank != 1 or as_tensor(b).rank != 1:
        raise Misfit
    return pointwise(operator.mul, (unsqueeze(a, 1), b))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "sum": functools.partial(_reduce, sum),
    "mean": functools.partial(_reduce, _mean),
    "prod": functools.partial(_reduce, math.prod),
    "amax": functools.partial(_reduce, max),
    "amin": functools.partial(_reduce, min),
    "argmax": functools.partial(_reduce, lambda numbers: numbers.index(max(numbers))),
    "argmin": functools.partial(_reduce, lambda numbers: numbers.index(min(numbers))),
    "cross_entropy": _cross_entropy,
    "mse_loss": _mse_loss,
    "logsumexp": functools.partial(_reduce, _logsumexp),
    "max": functools.partial(_extreme, max),
    "min": functools.partial(_extreme, min),
    "var": _var,
    "std": lambda *args, **keywords: ELEMENTWISE["sqrt"](_var(*args, **keywords)),
    "norm": _norm,
    "log_softmax": _log_softmax,
    "softmax": lambda x, dim: ELEMENTWISE["exp"](_log_softmax(x, dim)),
    "matmul": lambda a, b: _matmul(a, b),
    "dot": functools.partial(_matmul, rank=1),
    "mm": functools.partial(_matmul, rank=2),
    "bmm": functools.partial(_matmul, rank=3),
    "mv": lambda a, b: _matmul(a, b),
    "addmm": lambda bias, a, b: pointwise(operator.add, (bias, _matmul(a, b, rank=2))),
    "linear": _linear,
    "outer": _outer,
}
