"""Elementwise operations, with torch's names and keywords."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from gradlint.static.derive.tensor import Misfit, OutOfReach, Tensor, pointwise

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x)) if x > 0 else math.exp(x) / (1 + math.exp(x))


def _softplus(x: float, beta: float = 1, threshold: float = 20) -> float:
    return x if x * beta > threshold else math.log1p(math.exp(x * beta)) / beta


def _tanh_gelu(x: float) -> float:
    return x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _ndtr(x: float) -> float:
    return math.erfc(-x / math.sqrt(2)) / 2


def _clamp(x: float, min: float = -math.inf, max: float = math.inf) -> float:
    lifted = min if x < min else x
    return max if lifted > max else lifted


def _digamma(x: float) -> float:
    """By its asymptotic series, at a point far enough to the right."""
    if x < -100:
        return math.nan
    shift = max(math.ceil(20 - x), 0)
    at = x + shift
    series = math.log(at) - 1 / (2 * at) - 1 / (12 * at**2) + 1 / (120 * at**4) - 1 / (252 * at**6)
    return series - sum(1 / (x + step) for step in range(shift))


def _erfinv(y: float) -> float:
    """By Newton's method."""
    x = 0.0 if abs(y) < 1 else math.nan
    for _ in range(20):
        x -= (math.erf(x) - y) * math.sqrt(math.pi) / 2 * math.exp(x * x)
    return x


def _is_finite(x: float) -> bool:
    """Here NaN also stands for torch's infinities, so a test that meets one decides nothing."""
    if not math.isfinite(x):
        raise Misfit
    return True


def _bernoulli(noise: float, p: float) -> bool:
    if not 0 <= p <= 1:
        raise Misfit
    return noise < p


def _of_masks(function: Callable[[bool, bool], bool]) -> Callable[[float, float], bool]:
    def combined(a: float, b: float) -> bool:
        if a not in (0, 1) or b not in (0, 1):
            raise Misfit  # `&` and `|` work on the bits of other numbers.
        return function(bool(a), bool(b))

    return combined


def _power(base: float, exponent: float) -> float:
    exact = type(base) is int and type(exponent) is int and 0 <= exponent < 64
    return base**exponent if exact else math.pow(base, exponent)


_MATH = (
    "exp expm1 log1p log2 log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    " erf erfc atan2 hypot floor ceil trunc lgamma fmod copysign"
)
_NUMERIC: dict[str, Callable[..., float]] = {
    **{name: getattr(math, name) for name in _MATH.split()},
    "log": math.log,
    "add": lambda a, other, alpha=1: a + alpha * other,
    "sub": lambda a, other, alpha=1: a - alpha * other,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": _power,
    "abs": abs,
    "round": lambda x: float(round(x)),
    "sign": lambda x: (x > 0) - (x < 0),
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: math.pow(2, x),
    "maximum": max,
    "minimum": min,
    "sigmoid": _sigmoid,
    "logsigmoid": lambda x: -_softplus(-x),
    "softplus": _softplus,
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * math.tanh(_softplus(x)),
    "gelu": lambda x: x * _ndtr(x),
    "gelu_backward": lambda g, x: g * (_ndtr(x) + x * math.exp(-x * x / 2) / math.sqrt(math.tau)),
    "silu_backward": lambda g, x: g * _sigmoid(x) * (1 + x * _sigmoid(-x)),
    "sigmoid_backward": lambda g, y: g * y * (1 - y),
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "relu": lambda x: _clamp(x, 0),
    "relu6": lambda x: _clamp(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01: x if x > 0 else x * negative_slope,
    "elu": lambda x, alpha=1: x if x > 0 else alpha * math.expm1(x),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "heaviside": lambda x, values: values if x == 0 else x > 0,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "where": lambda condition, input, other: input if condition else other,
    "masked_fill": lambda x, mask, value: value if mask else x,
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "softsign": lambda x: x / (1 + abs(x)),
    "tanhshrink": lambda x: x - math.tanh(x),
    "softshrink": lambda x, lambd=0.5: x - _clamp(x, -lambd, lambd),
    "hardshrink": lambda x, lambd=0.5: x if abs(x) > lambd else 0.0,
    "threshold": lambda x, threshold, value: x if x > threshold else value,
    "celu": lambda x, alpha=1: x if x > 0 else alpha * math.expm1(x / alpha),
    "selu": lambda x: _SELU_SCALE * (x if x > 0 else _SELU_ALPHA * math.expm1(x)),
    "logit": lambda x: math.log(x / (1 - x)),
    "logaddexp": lambda a, b: b + _softplus(a - b, threshold=40),
    "xlogy": lambda x, y: x * math.log(y) if x else 0.0,
    "sinc": lambda x: math.sin(math.pi * x) / (math.pi * x) if x else 1.0,
    "ndtr": _ndtr,
    "erfinv": _erfinv,
    "deg2rad": math.radians,
    "rad2deg": math.degrees,
    "digamma": _digamma,
    "frac": lambda x: x - math.trunc(x),
    # Here every undefined result is NaN, even where torch has an infinity, so none is replaced.
    "nan_to_num": lambda x, nan=0, posinf=0, neginf=0: x,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
}
_LOGICAL: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "bool": bool,
    "bernoulli": _bernoulli,
    "isnan": lambda x: not _is_finite(x),
    "isinf": lambda x: not _is_finite(x),
    "isfinite": _is_finite,
    "logical_not": operator.not_,
    "logical_and": _of_masks(operator.and_),
    "logical_or": _of_masks(operator.or_),
    "logical_xor": _of_masks(operator.xor),
}
COMPARISONS = frozenset(_LOGICAL)


def _lift(name: str, function: Callable[..., float]) -> Callable[..., Any]:
    def lifted(*args: Any, **keywords: Any) -> Any:
        if name == "clamp":
            keywords |= dict(zip(("min", "max"), args[1:], strict=False))
            args, keywords = args[:1], {k: v for k, v in keywords.items() if v is not None}
        if name == "gelu" and keywords.pop("approximate", "none") == "tanh":
            return pointwise(_tanh_gelu, args)
        operands = [*args, *keywords.values()]
        if name == "add" and all(type(operand) is tuple for operand in operands):
            return args[0] + args[1]
        if name in ("eq", "ne") and not any(isinstance(each, Tensor) for each in operands):
            return function(*args)
        if str in map(type, operands):
            raise OutOfReach(f"this form of `{name}`")
        is_mask = name in _LOGICAL or (
            name == "mul" and all(isinstance(each, Tensor) and each.is_mask for each in operands)
        )
        if not keywords:
            return pointwise(function, operands, is_mask)

        def with_keywords(*numbers: float) -> float:
            named = dict(zip(keywords, numbers[len(args) :], strict=True))
            return function(*numbers[: len(args)], **named)

        return pointwise(with_keywords, operands, is_mask)

    return lifted


OPERATIONS = {name: _lift(name, function) for name, function in (_NUMERIC | _LOGICAL).items()}
