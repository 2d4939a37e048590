"""Operations that move, select or create elements."""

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

_WHOLE = slice(None)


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
    dims = range(tensor.rank) if dim is None else [axis(dim, tensor.rank)]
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


def _positions(indices: Tensor, size: int) -> list[int]:
    if any(number not in range(size) for number in indices.data):
        raise Misfit
    return [int(number) for number in indices.data]


def _index(x: Any, where: Any) -> Any:
    if type(x) is tuple:
        return x[where] if isinstance(where, slice) else x[axis(where, len(x))]
    tensor = as_tensor(x)
    if isinstance(where, Tensor):
        return _select(tensor, where)
    parts = list(where) if type(where) is tuple else [where]
    if len(parts) == 2 and all(isinstance(part, Tensor) for part in parts):
        return _select_pairs(tensor, *parts)
    # A literal index or slice says that the real sizes matter.
    if any(part is not None and part is not ... and part != _WHOLE for part in parts):
        raise OutOfReach
    spare = tensor.rank - parts.count(_WHOLE)
    if spare < 0:
        raise Misfit
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [_WHOLE] * spare
    sizes = iter(tensor.shape)
    return reshape(tensor, tuple(1 if part is None else next(sizes) for part in parts))


def _select(tensor: Tensor, where: Tensor) -> Tensor:
    if where.is_mask:
        if where.shape != tensor.shape:
            raise Misfit
        chosen = [number for number, keep in zip(tensor.data, where.data, strict=True) if keep]
        return Tensor((len(chosen),), chosen)
    if not tensor.rank or not where.rank:
        raise Misfit
    width = len(tensor.data) // tensor.shape[0]
    rows = _positions(where, tensor.shape[0])
    data = [number for row in rows for number in tensor.data[row * width : (row + 1) * width]]
    return Tensor(where.shape + tensor.shape[1:], data)


def _select_pairs(tensor: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    if tensor.rank != 2 or rows.rank != 1 or rows.shape != columns.shape or columns.is_mask:
        raise Misfit
    height, width = tensor.shape
    pairs = zip(_positions(rows, height), _positions(columns, width), strict=True)
    return Tensor(rows.shape, [tensor.data[row * width + column] for row, column in pairs])


def _noise(like: Any) -> Tensor:
    """The same numbers each time, as for a mask that forward draws and backward replays."""
    tensor = as_tensor(like)
    return Tensor(tensor.shape, [(0.1 + 0.618 * index) % 1 for index in range(len(tensor.data))])


def _assign(x: Any, where: Any, value: Any) -> Tensor:
    tensor = as_tensor(x)
    numbered = Tensor(tensor.shape, list(map(float, range(len(tensor.data)))))
    targets, data = _index(numbered, where), list(tensor.data)
    if targets.data:
        values = tensors.expand(as_tensor(value), targets.shape)
        for target, number in zip(targets.data, values.data, strict=True):
            data[int(target)] = number
    return Tensor(tensor.shape, data)


def _index_add(x: Any, dim: Any, index: Any, source: Any) -> Tensor:
    tensor, added = transpose(x, 0, dim), transpose(source, 0, dim)
    targets = _select(
        Tensor(tensor.shape, list(map(float, range(len(tensor.data))))), as_tensor(index)
    )
    if as_tensor(index).rank != 1 or index.is_mask or targets.shape != added.shape:
        raise Misfit
    data = list(tensor.data)
    for target, number in zip(targets.data, added.data, strict=True):
        data[int(target)] += number
    return transpose(Tensor(tensor.shape, data), 0, dim)


def one_hot(index: Any, num_classes: Any) -> Tensor:
    return _select(_eye(num_classes), as_tensor(index)._replace(is_mask=False))


def _eye(size: Any) -> Tensor:
    count = tensors.element_count((as_int(size), size))
    return Tensor((size, size), [float(offset % (size + 1) == 0) for offset in range(count)])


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


def _constant(value: Any) -> Tensor:
    if type(value) is tuple:
        raise OutOfReach
    return as_tensor(value)


OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("same", "numpy", "from_numpy"), lambda x: x),
    "tuple": lambda *items: items,
    "slice": slice,
    "unpack": _unpack,
    "shape": _size,
    "size": _size,
    "dim": lambda x: as_tensor(x).rank,
    "numel": lambda x: math.prod(x) if type(x) is tuple else len(as_tensor(x).data),
    "len": lambda x: len(x) if type(x) is tuple else _size(x, 0),
    "view": reshape,
    "reshape": reshape,
    "flatten": _flatten,
    "unsqueeze": unsqueeze,
    "squeeze": _squeeze,
    "transpose": transpose,
    "t": _matrix_transpose,
    "T": _matrix_transpose,
    "mT": lambda x: transpose(x, -1, -2),
    "permute": lambda x, *dims: tensors.permute(x, [axis(d, x.rank) for d in as_shape(dims)]),
    "expand": _expand,
    "broadcast_to": _expand,
    "sum_to_size": lambda x, *sizes: tensors.sum_to(as_tensor(x), as_shape(sizes)),
    "index": _index,
    "assign": _assign,
    "index_add": _index_add,
    "one_hot": one_hot,
    "eye": _eye,
    "tensor": _constant,
    "new_tensor": lambda _, value: _constant(value),
    "zeros": lambda *sizes: filled(as_shape(sizes), 0.0),
    "ones": lambda *sizes: filled(as_shape(sizes), 1.0),
    "new_zeros": lambda _, *sizes: filled(as_shape(sizes), 0.0),
    "new_ones": lambda _, *sizes: filled(as_shape(sizes), 1.0),
    "resize": lambda _, *sizes: filled(as_shape(sizes), math.nan),
    "rand_like": _noise,
    "zeros_like": lambda x: filled(_size(x), 0.0),
    "ones_like": lambda x: filled(_size(x), 1.0),
    "full_like": lambda x, fill_value: filled(_size(x), _number(fill_value)),
}
