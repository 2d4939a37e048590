"""Elementwise operations, with torch's names and keywords."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from gradlint.static.derive.tensor import OutOfReach, Tensor, pointwise


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x)) if x > 0 else math.exp(x) / (1 + math.exp(x))


def _softplus(x: float, beta: float = 1, threshold: float = 20) -> float:
    return x if x * beta > threshold else math.log1p(math.exp(x * beta)) / beta


def _tanh_gelu(x: float) -> float:
    return x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _gelu(x: float) -> float:
    return x * (1 + math.erf(x / math.sqrt(2))) / 2


def _clamp(x: float, min: float = -math.inf, max: float = math.inf) -> float:
    lifted = min if x < min else x
    return max if lifted > max else lifted


def _power(base: float, exponent: float) -> float:
    exact = type(base) is int and type(exponent) is int and 0 <= exponent < 64
    return base**exponent if exact else math.pow(base, exponent)


_MATH = (
    "exp expm1 log1p log2 log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    " erf erfc atan2 hypot floor ceil trunc lgamma"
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
    "gelu": _gelu,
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
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
}
_LOGICAL: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "bool": bool,
    "logical_not": operator.not_,
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
    "logical_xor": lambda a, b: bool(a) != bool(b),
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
            raise OutOfReach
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
