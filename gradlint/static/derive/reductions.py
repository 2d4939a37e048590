"""Reductions, and the normalisations and losses that are made of them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from gradlint.static.derive.elementwise import OPERATIONS as ELEMENTWISE
from gradlint.static.derive.indexing import gather
from gradlint.static.derive.shapes import reshape, unsqueeze
from gradlint.static.derive.tensor import (
    Misfit,
    OutOfReach,
    Tensor,
    as_shape,
    as_tensor,
    axis,
    broadcast_offsets,
    pointwise,
)

Combine = Callable[[list[float]], float]


def reduce(combine: Combine, x: Any, dim: Any = None, keepdim: Any = False) -> Tensor:
    tensor = as_tensor(x)
    # To torch, an empty list of dimensions means all of them.
    listed = range(tensor.rank) if dim in (None, ()) else as_shape([dim])
    dims = {axis(each, tensor.rank) for each in listed}
    kept = tuple(1 if index in dims else size for index, size in enumerate(tensor.shape))
    # Nobody reduces a single number, and on one a missing 1/N would go unnoticed.
    if kept == tensor.shape:
        raise Misfit
    groups: list[list[float]] = [[] for _ in range(math.prod(kept))]
    for offset, number in zip(broadcast_offsets(kept, tensor.shape), tensor.data, strict=True):
        groups[offset].append(number)
    shape = kept if keepdim else tuple(s for index, s in enumerate(kept) if index not in dims)
    return Tensor(shape, [combine(group) for group in groups], combine in (any, all))


def mean(numbers: list[float]) -> float:
    return sum(numbers) / len(numbers)


def _prod(x: Any, dim: Any = None, keepdim: Any = False) -> Any:
    """The product of a tensor's elements, or of a shape as in `math.prod(x.shape)`."""
    return math.prod(as_shape(x)) if type(x) is tuple else reduce(math.prod, x, dim, keepdim)


def _logsumexp(numbers: list[float]) -> float:
    top = max(numbers)
    return top + math.log(sum(math.exp(number - top) for number in numbers))


def _var(
    x: Any, dim: Any = None, unbiased: Any = True, keepdim: Any = False, correction: Any = None
) -> Tensor:
    lost = int(bool(unbiased)) if correction is None else correction

    def variance(numbers: list[float]) -> float:
        centre = mean(numbers)
        return float(sum((number - centre) ** 2 for number in numbers) / (len(numbers) - lost))

    return reduce(variance, x, dim, keepdim)


def _var_mean(x: Any, dim: Any = None, *, keepdim: Any = False, **options: Any) -> Any:
    return _var(x, dim, keepdim=keepdim, **options), reduce(mean, x, dim, keepdim)


def _std_mean(x: Any, dim: Any = None, **options: Any) -> Any:
    variance, centre = _var_mean(x, dim, **options)
    return ELEMENTWISE["sqrt"](variance), centre


def _vector_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: Any = False) -> Tensor:
    if ord == math.inf:
        return reduce(lambda numbers: max(map(abs, numbers)), x, dim, keepdim)
    if isinstance(ord, str):
        raise OutOfReach(f"the norm {ord!r}")
    if not ord >= 1:
        raise Misfit
    return reduce(lambda numbers: sum(abs(n) ** ord for n in numbers) ** (1 / ord), x, dim, keepdim)


def _norm(x: Any, p: Any = 2, dim: Any = None, keepdim: Any = False) -> Tensor:
    return _vector_norm(x, 2 if p in ("fro", None) else p, dim, keepdim)


def _linalg_norm(x: Any, ord: Any = None, dim: Any = None, keepdim: Any = False) -> Tensor:
    count = as_tensor(x).rank if dim is None else len(as_shape([dim]))
    if count > 1 and ord not in (None, "fro"):
        raise Misfit if dim is None else OutOfReach(f"the matrix norm {ord!r}")
    return _norm(x, ord, dim, keepdim)


def _extreme(choose: Callable[..., float], x: Any, *others: Any) -> Any:
    """`max` and `min`, but for their form that returns indices too."""
    if not others:
        return reduce(choose, x)
    if not isinstance(others[0], Tensor):
        raise OutOfReach("`max` or `min` along a dimension that is not known")
    return pointwise(choose, (x, *others))


def _log_softmax(x: Any, dim: Any) -> Any:
    return pointwise(operator.sub, (x, reduce(_logsumexp, x, dim, keepdim=True)))


def _normalize(x: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Any:
    return pointwise(lambda n, size: n / max(size, eps), (x, _vector_norm(x, p, dim, True)))


def _cosine_similarity(a: Any, b: Any, dim: Any = 1, eps: Any = 1e-8) -> Tensor:
    units = [_normalize(each, 2, dim, eps) for each in (a, b)]
    return reduce(sum, pointwise(operator.mul, units), dim)


def _cdist(a: Any, b: Any, p: Any = 2) -> Tensor:
    return _vector_norm(pointwise(operator.sub, (unsqueeze(a, -2), unsqueeze(b, -3))), p, -1)


def _rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    shape = as_shape([normalized_shape])
    if as_tensor(x).shape[-len(shape) :] != shape or (weight is not None and weight.shape != shape):
        raise Misfit
    square = reduce(lambda row: mean([n * n for n in row]), x, (*range(-len(shape), 0),), True)
    operands = (x, square, eps or 0.0, 1.0 if weight is None else weight)
    return pointwise(lambda n, size, guard, gain: gain * n / math.sqrt(size + guard), operands)


def _layer_norm(
    x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    dims = tuple(range(-len(as_shape([normalized_shape])), 0))
    centred = pointwise(operator.sub, (x, reduce(mean, x, dims, True)))
    scaled = _rms_norm(centred, normalized_shape, weight, eps)
    return scaled if bias is None else pointwise(operator.add, (scaled, bias))


def _per_channel(values: Any, like: Tensor) -> Tensor:
    """A vector, shaped so that it broadcasts along the second dimension of `like`."""
    if as_tensor(values).shape != like.shape[1:2]:
        raise Misfit
    return reshape(values, -1, *[1] * (like.rank - 2))


def _group_norm(x: Any, groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    if as_tensor(x).shape[1] % groups:
        raise Misfit
    rows = reshape(x, x.shape[0], groups, -1)
    return affine(reshape(_layer_norm(rows, rows.shape[-1], eps=eps), x.shape), weight, bias)


def _batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    if training:
        running_var, running_mean = _var_mean(x, (0, *range(2, x.rank)), unbiased=False)
    operands = (x, _per_channel(running_mean, x), _per_channel(running_var, x), eps)
    scaled = pointwise(lambda n, centre, var, tiny: (n - centre) / math.sqrt(var + tiny), operands)
    return affine(scaled, weight, bias)


def affine(x: Tensor, weight: Any, bias: Any) -> Tensor:
    """Scales and shifts each channel."""
    for combine, values in ((operator.mul, weight), (operator.add, bias)):
        x = x if values is None else pointwise(combine, (x, _per_channel(values, x)))
    return x


def _prelu(x: Any, weight: Any) -> Any:
    slope = weight if len(as_tensor(weight).data) == 1 else _per_channel(weight, as_tensor(x))
    return ELEMENTWISE["leaky_relu"](x, slope)


def _reduced(losses: Tensor, reduction: Any) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise OutOfReach("a `reduction` that is not known")
    return losses if reduction == "none" else reduce(sum if reduction == "sum" else mean, losses)


def _kl_div(x: Any, other: Any, *, reduction: Any = "mean") -> Any:
    losses = as_tensor(pointwise(lambda log, p: p and p * (math.log(p) - log), (x, other)))
    if reduction == "batchmean":
        return pointwise(operator.truediv, (reduce(sum, losses), as_tensor(x).shape[0]))
    return _reduced(losses, reduction)


def _nll_loss(x: Any, target: Any, *, reduction: Any = "mean", ignore_index: Any = -100) -> Tensor:
    if ignore_index in as_tensor(target).data:
        raise Misfit
    chosen = gather(x, 1, unsqueeze(target, 1))
    return _reduced(Tensor(target.shape, [-number for number in chosen.data]), reduction)


def _cross_entropy(
    x: Any, target: Any, *, reduction: Any = "mean", label_smoothing: Any = 0, **options: Any
) -> Tensor:
    logs, lerp = _log_softmax(x, 1), ELEMENTWISE["lerp"]
    if options or as_tensor(target).shape != logs.shape:
        logs = lerp(logs, reduce(mean, logs, 1, True), label_smoothing)
        return _nll_loss(logs, target, reduction=reduction, **options)
    target = lerp(target, 1 / logs.shape[1], label_smoothing)
    return _reduced(reduce(sum, pointwise(lambda p, log: -p * log, (target, logs)), 1), reduction)


def _loss(of_pair: Callable[..., float]) -> Callable[..., Tensor]:
    def loss(x: Any, other: Any, *, reduction: Any = "mean", **options: Any) -> Tensor:
        losses = pointwise(functools.partial(of_pair, **options), (x, other))
        return _reduced(as_tensor(losses), reduction)

    return loss


def _huber(x: float, y: float, delta: float = 1) -> float:
    return (x - y) ** 2 / 2 if abs(x - y) < delta else delta * (abs(x - y) - delta / 2)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "sum": functools.partial(reduce, sum),
    "mean": functools.partial(reduce, mean),
    "prod": _prod,
    "any": functools.partial(reduce, any),
    "all": functools.partial(reduce, all),
    "amax": functools.partial(reduce, max),
    "amin": functools.partial(reduce, min),
    "argmax": functools.partial(reduce, lambda numbers: numbers.index(max(numbers))),
    "argmin": functools.partial(reduce, lambda numbers: numbers.index(min(numbers))),
    "logsumexp": functools.partial(reduce, _logsumexp),
    "max": functools.partial(_extreme, max),
    "min": functools.partial(_extreme, min),
    "var": _var,
    "var_mean": _var_mean,
    "std": lambda x, dim=None, *rest, **named: ELEMENTWISE["sqrt"](_var(x, dim, *rest, **named)),
    "std_mean": _std_mean,
    "norm": _norm,
    "linalg.matrix_norm": lambda x, ord="fro", dim=(-2, -1), keepdim=False: _linalg_norm(
        x, ord, dim, keepdim
    ),
    "linalg.norm": _linalg_norm,
    "linalg.vector_norm": _vector_norm,
    "log_softmax": _log_softmax,
    "softmax": lambda x, dim: ELEMENTWISE["exp"](_log_softmax(x, dim)),
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "cdist": _cdist,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "prelu": _prelu,
    "kl_div": _kl_div,
    "nll_loss": _nll_loss,
    "cross_entropy": _cross_entropy,
    "mse_loss": _loss(lambda x, y: (x - y) ** 2),
    "l1_loss": _loss(lambda x, y: abs(x - y)),
    "huber_loss": _loss(_huber),
    "smooth_l1_loss": _loss(lambda x, y, beta=1: _huber(x, y, beta) / beta),
    "binary_cross_entropy": _loss(lambda p, y: -y * math.log(p) - (1 - y) * math.log1p(-p)),
    "binary_cross_entropy_with_logits": _loss(lambda x, y: _logsumexp([0, x]) - x * y),
}
