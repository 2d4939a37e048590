"""Operations that reshape a tensor, make a new one, or read its size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gradlint.static.derive import tensor as tensors
from gradlint.static.derive.tensor import (
    Misfit,
    OutOfReach,
    Tensor,
    as_int,
    as_shape,
    as_tensor,
    axis,
    filled,
)


def reshape(x: Any, *sizes: Any) -> Tensor:
    tensor, shape = as_tensor(x), as_shape(sizes)
    rest = len(tensor.data) // (abs(math.prod(shape)) or 1)
    shape = tuple(rest if size == -1 else size for size in shape)
    if tensors.element_count(shape) != len(tensor.data):
        raise Misfit
    return tensor._replace(shape=shape)


def unsqueeze(x: Any, dim: Any) -> Tensor:
    tensor = as_tensor(x)
    at = axis(dim, tensor.rank + 1)
    return tensor._replace(shape=(*tensor.shape[:at], 1, *tensor.shape[at:]))


def _squeeze(x: Any, dim: Any = None) -> Tensor:
    tensor = as_tensor(x)
    dims = range(tensor.rank) if dim is None else [axis(d, tensor.rank) for d in as_shape([dim])]
    # Whoever squeezes expects a dimension of size 1, which these trial shapes may lack.
    if all(tensor.shape[each] > 1 for each in dims):
        raise Misfit
    return reshape(tensor, tuple(s for i, s in enumerate(tensor.shape) if s > 1 or i not in dims))


def _flatten(x: Any, start_dim: Any = 0, end_dim: Any = -1) -> Tensor:
    shape = as_tensor(x).shape
    start, end = axis(start_dim, len(shape)), axis(end_dim, len(shape))
    return reshape(x, *shape[:start], -1, *shape[end + 1 :])


def transpose(x: Any, dim0: Any, dim1: Any) -> Tensor:
    tensor = as_tensor(x)
    order, a, b = list(range(tensor.rank)), axis(dim0, tensor.rank), axis(dim1, tensor.rank)
    order[a], order[b] = b, a
    return tensors.permute(tensor, order)


def _movedim(x: Any, dim0: Any, dim1: Any) -> Tensor:
    order = list(range(as_tensor(x).rank))
    target = axis(dim1, len(order))
    order.insert(target, order.pop(axis(dim0, len(order))))
    return tensors.permute(x, order)


def _unflatten(x: Any, dim: Any, sizes: Any) -> Tensor:
    along = axis(dim, as_tensor(x).rank)
    return reshape(x, *x.shape[:along], *as_shape([sizes]), *x.shape[along + 1 :])


def _matrix_transpose(x: Any) -> Tensor:
    if as_tensor(x).rank != 2:
        raise Misfit
    return transpose(x, 0, 1)


def _expand(x: Any, *sizes: Any) -> Tensor:
    tensor, shape = as_tensor(x), as_shape(sizes)
    own = (1,) * (len(shape) - tensor.rank) + tensor.shape
    return tensors.expand(
        tensor, tuple(o if s == -1 else s for s, o in zip(shape, own, strict=False))
    )


def _noise(like: Any) -> Tensor:
    """The same numbers each time, as for a mask that forward draws and backward replays."""
    tensor = as_tensor(like)
    return Tensor(tensor.shape, [(0.1 + 0.618 * index) % 1 for index in range(len(tensor.data))])


def _meshgrid(*vectors: Any, indexing: Any = "ij") -> tuple[Tensor, ...]:
    if indexing != "ij":
        raise OutOfReach("this form of `meshgrid`")
    vectors = vectors[0] if type(vectors[0]) is tuple else vectors
    trailing = range(len(vectors))[::-1]
    return _broadcast(*(reshape(v, -1, *[1] * n) for v, n in zip(vectors, trailing, strict=True)))


def _broadcast(*operands: Any) -> tuple[Tensor, ...]:
    shape = tensors.joint_shape([as_tensor(each).shape for each in operands])
    return tuple(tensors.expand(as_tensor(each), shape) for each in operands)


def _one_hot(index: Any, num_classes: Any) -> Tensor:
    labels, classes = as_tensor(index), range(as_int(num_classes))
    if not labels.rank or any(label not in classes for label in labels.data):
        raise Misfit
    tensors.element_count(shape := (*labels.shape, num_classes))
    return Tensor(shape, [float(label == each) for label in labels.data for each in classes])


def eye(n: Any, m: Any = None) -> Tensor:
    height, width = shape = as_shape((n, n if m is None else m))
    tensors.element_count(shape)
    return Tensor(shape, [float(i == j) for i in range(height) for j in range(width)])


def _arange(first: Any, second: Any = None, step: Any = 1) -> Tensor:
    bounds = (0, first, step) if second is None else (first, second, step)
    start, stop, step = (each if type(each) is int else _number(each) for each in bounds)
    count = tensors.element_count((math.ceil((stop - start) / step),))
    return Tensor((count,), [float(start + step * index) for index in range(count)])


def _linspace(first: Any, last: Any, steps: Any) -> Tensor:
    start, gap = _number(first), (_number(last) - _number(first)) / (as_int(steps) - 1)
    return Tensor(
        (steps,), [start + gap * index for index in range(tensors.element_count((steps,)))]
    )


def _full(size: Any, fill_value: Any) -> Tensor:
    return filled(as_shape([size]), _number(fill_value))


def _same(x: Any, shape: Any = None) -> Any:
    if shape is not None and as_tensor(x).shape != shape:
        raise Misfit
    return x


def _size(x: Any, dim: Any = None) -> Any:
    shape = as_tensor(x).shape
    return shape if dim is None else shape[axis(dim, len(shape))]


def _unpack(shape: Any, position: int, count: int | None) -> Any:
    if type(shape) is not tuple or count not in (None, len(shape)):
        raise Misfit
    return shape[axis(position, len(shape))]


def _number(value: Any) -> float:
    (number,) = as_tensor(value).data
    return number


OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("numpy", "from_numpy", "tolist"), lambda x: x),
    "same": _same,
    "tuple": lambda *items: items,
    "int": lambda x: int(_number(x)),
    "unpack": _unpack,
    "shape": _size,
    "size": _size,
    "dim": lambda x: as_tensor(x).rank,
    "numel": lambda x: math.prod(x) if type(x) is tuple else len(as_tensor(x).data),
    "len": lambda x: len(x) if type(x) is tuple else _size(x, 0),
    "view": reshape,
    "reshape": reshape,
    "flatten": _flatten,
    "ravel": lambda x: reshape(x, -1),
    "unsqueeze": unsqueeze,
    "squeeze": _squeeze,
    "transpose": transpose,
    "t": _matrix_transpose,
    "T": _matrix_transpose,
    "mT": lambda x: transpose(x, -1, -2),
    "permute": lambda x, *dims: tensors.permute(x, [axis(d, x.rank) for d in as_shape(dims)]),
    "expand": _expand,
    "broadcast_to": _expand,
    "broadcast_tensors": _broadcast,
    "meshgrid": _meshgrid,
    "sum_to_size": lambda x, *sizes: tensors.sum_to(as_tensor(x), as_shape(sizes)),
    "movedim": _movedim,
    "unflatten": _unflatten,
    "one_hot": _one_hot,
    "eye": eye,
    "arange": _arange,
    "linspace": _linspace,
    "tensor": tensors.from_nested,
    "new_tensor": lambda like, data: tensors.from_nested(data),
    "resize": lambda like, *sizes: filled(as_shape(sizes), math.nan),
    "rand_like": _noise,
    "full": _full,
    "new_full": lambda like, size, fill_value: _full(size, fill_value),
    "full_like": lambda x, fill_value: _full(_size(x), fill_value),
}
# What `empty` leaves in a tensor is NaN here, so a formula that reads it gets no verdict.
for _name, _fill in (("zeros", 0.0), ("ones", 1.0), ("empty", math.nan)):
    OPERATIONS |= {
        _name: lambda *sizes, fill=_fill: filled(as_shape(sizes), fill),
        f"new_{_name}": lambda like, *sizes, fill=_fill: filled(as_shape(sizes), fill),
        f"{_name}_like": lambda x, *, fill=_fill: filled(_size(x), fill),
    }
