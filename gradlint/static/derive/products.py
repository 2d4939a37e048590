"""Matrix products and `einsum`."""

from __future__ import annotations

import functools
import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any

from gradlint.static.derive.axes import OPERATIONS as AXES
from gradlint.static.derive.indexing import pick
from gradlint.static.derive.reductions import reduce
from gradlint.static.derive.shapes import reshape, transpose, unsqueeze
from gradlint.static.derive.tensor import (
    Misfit,
    Shape,
    Tensor,
    as_int,
    as_shape,
    as_tensor,
    axis,
    element_count,
    expand,
    joint_shape,
    offsets,
    pointwise,
    strides,
)


def matmul(a: Any, b: Any, ranks: Shape = ()) -> Tensor:
    """`ranks` are those of the operands, for an operation that accepts no others."""
    left, right = as_tensor(a), as_tensor(b)
    if not left.rank or not right.rank or ranks not in ((), (left.rank, right.rank)):
        raise Misfit
    inner, height, width = left.shape[-1], left.shape[-2:-1], right.shape[1:][-1:]
    if inner != right.shape[-min(right.rank, 2)]:
        raise Misfit
    batch = joint_shape([left.shape[:-2], right.shape[:-2]])
    rows = expand(left, batch + left.shape[-2:]).data
    columns = expand(right, batch + right.shape[-2:]).data
    tall, wide, data = math.prod(height), math.prod(width), []
    element_count(batch + height + width)
    for item in range(math.prod(batch)):
        matrix = columns[item * inner * wide : (item + 1) * inner * wide]
        for start in range(item * tall * inner, (item + 1) * tall * inner, inner):
            row = rows[start : start + inner]
            data += [sum(map(operator.mul, row, matrix[column::wide])) for column in range(wide)]
    return Tensor(batch + height + width, data)


def _added_product(ranks: Shape) -> Callable[..., Any]:
    def added(x: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
        def combine(old: float, new: float, keep: float, gain: float) -> float:
            return (keep * old if keep else 0.0) + gain * new

        return pointwise(combine, (x, matmul(a, b, ranks), beta, alpha))

    return added


def _numpy_dot(a: Any, b: Any) -> Tensor:
    if as_tensor(b).rank > 2:
        raise Misfit
    return matmul(a, b)


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    product = matmul(x, transpose(weight, 0, 1))
    return product if bias is None else pointwise(operator.add, (product, bias))


def contract(inputs: Sequence[Sequence[Any]], output: Sequence[Any], operands: Any) -> Tensor:
    """`einsum`, with a list of labels for each operand and one for the result."""
    pairs = list(zip(inputs, map(as_tensor, operands), strict=True))
    sizes: dict[Any, int] = {}
    for labels, tensor in pairs:
        for label, size in zip(labels, tensor.shape, strict=True):
            if sizes.setdefault(label, size) != size:
                raise Misfit

    def walk(labels: Sequence[Any], shape: Shape) -> list[int]:
        own = list(zip(labels, strides(shape), strict=True))
        steps = tuple(sum(step for each, step in own if each == label) for label in sizes)
        return offsets(tuple(sizes.values()), steps)

    shape = tuple(sizes.get(label, 0) for label in output)
    data = [0.0] * element_count(shape)
    columns = [[t.data[offset] for offset in walk(labels, t.shape)] for labels, t in pairs]
    for target, *factors in zip(walk(output, shape), *columns, strict=True):
        data[target] += math.prod(factors)
    return Tensor(shape, data)


def einsum(equation: Any, *operands: Any) -> Tensor:
    tensors = operands[0] if len(operands) == 1 and type(operands[0]) is tuple else operands
    left, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        once = [label for label in string.ascii_letters if left.count(label) == 1]
        output = "." + "".join(sorted(once))
    inputs = left.split(",")
    spare = [as_tensor(t).rank - len(each) + 1 for each, t in zip(inputs, tensors, strict=True)]
    most = max((n for each, n in zip(inputs, spare, strict=True) if "." in each), default=0)

    def written_out(labels: str, count: int) -> str:
        return labels.replace(".", string.digits[:count][::-1] if count > 0 else "")

    return contract(list(map(written_out, inputs, spare)), written_out(output, most), tensors)


def _tensordot(a: Any, b: Any, dims: Any = 2) -> Tensor:
    left, right = list(range(as_tensor(a).rank)), [-1 - dim for dim in range(as_tensor(b).rank)]
    if type(dims) is not tuple:
        dims = tuple(range(-as_int(dims), 0)), tuple(range(dims))
    for ours, theirs in zip(as_shape(dims[:1]), as_shape(dims[1:]), strict=True):
        right[axis(theirs, len(right))] = axis(ours, len(left))
    kept = [label for label in left + right if (left + right).count(label) == 1]
    return contract([left, right], kept, (a, b))


def _outer(a: Any, b: Any) -> Any:
    if as_tensor(a).rank != 1 or as_tensor(b).rank != 1:
        raise Misfit
    return pointwise(operator.mul, (unsqueeze(a, 1), b))


def _kron(a: Any, b: Any) -> Tensor:
    blocks = einsum("ij,kl->ikjl", a, b)
    return reshape(blocks, a.shape[0] * b.shape[0], -1)


def _attention(a: Any, b: Any, x: Any, *, is_causal: Any = False, scale: Any = None) -> Tensor:
    """Scaled dot-product attention of the queries `a`, the keys `b` and the values `x`."""
    scale = as_tensor(a).shape[-1] ** -0.5 if scale is None else scale
    weights = pointwise(lambda n, by: math.exp(n * by), (matmul(a, transpose(b, -1, -2)), scale))
    weights = AXES["tril"](weights) if is_causal else weights
    return matmul(pointwise(operator.truediv, (weights, reduce(sum, weights, -1, True))), x)


def _cross(a: Any, b: Any, dim: Any = -1) -> Any:
    """Without `dim`, torch takes the first dimension of size 3, which in real use is the last."""
    shape = as_tensor(a).shape
    if shape[as_int(dim)] != 3 or as_tensor(b).rank != len(shape) or b.shape[dim] != 3:
        raise Misfit
    turned = [pick(each, dim, rows) for each in (a, b) for rows in ((1, 2, 0), (2, 0, 1))]
    return pointwise(lambda a1, a2, b1, b2: a1 * b2 - a2 * b1, turned)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "matmul": lambda a, b: matmul(a, b),
    "numpy.dot": _numpy_dot,
    "dot": functools.partial(matmul, ranks=(1, 1)),
    "mv": functools.partial(matmul, ranks=(2, 1)),
    "mm": functools.partial(matmul, ranks=(2, 2)),
    "bmm": functools.partial(matmul, ranks=(3, 3)),
    "addmv": _added_product((2, 1)),
    "addmm": _added_product((2, 2)),
    "baddbmm": _added_product((3, 3)),
    "linear": _linear,
    "outer": _outer,
    "inner": lambda a, b: _tensordot(a, b, (-1, -1)),
    "kron": _kron,
    "linalg.multi_dot": lambda tensors: functools.reduce(matmul, tensors),
    "scaled_dot_product_attention": _attention,
    "einsum": einsum,
    "tensordot": _tensordot,
    "cross": _cross,
}
