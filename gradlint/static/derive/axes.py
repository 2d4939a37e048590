"""Operations along one dimension: joining, splitting, repeating, padding, scans and sorting."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from gradlint.static.derive.indexing import gather, pick
from gradlint.static.derive.shapes import reshape, transpose, unsqueeze
from gradlint.static.derive.tensor import (
    Misfit,
    OutOfReach,
    Tensor,
    as_int,
    as_shape,
    as_tensor,
    axis,
    element_count,
    filled,
    from_nested,
    offsets,
    pointwise,
    strides,
    taken,
)


def length_along(x: Any, dim: Any) -> int:
    return as_tensor(x).shape[axis(dim, as_tensor(x).rank)]


def _long(x: Any, dim: Any) -> int:
    """Nobody scans or flips a single number, and on one the operation would be an identity."""
    if length_along(x, dim) == 1:
        raise Misfit
    return length_along(x, dim)


def cat(tensors: Any, dim: Any = 0) -> Tensor:
    if type(tensors) is not tuple:
        raise Misfit
    parts = [as_tensor(each) for each in tensors]
    along = axis(dim, parts[0].rank)
    before, after = parts[0].shape[:along], parts[0].shape[along + 1 :]
    if any(part.shape != (*before, part.shape[along], *after) for part in parts):
        raise Misfit
    shape, data = (*before, sum(part.shape[along] for part in parts), *after), []
    element_count(shape)
    for block, part in itertools.product(range(math.prod(before)), parts):
        width = math.prod(part.shape[along:])
        data += part.data[block * width : (block + 1) * width]
    return Tensor(shape, data, all(part.is_mask for part in parts))


def stack(tensors: Any, dim: Any = 0) -> Tensor:
    if type(tensors) is not tuple:
        raise Misfit
    return cat(tuple(unsqueeze(each, dim) for each in tensors), dim)


def _split(x: Any, split_size: Any, dim: Any = 0) -> tuple[Tensor, ...]:
    rows = range(length_along(x, dim))
    if type(split_size) is not tuple:
        starts = rows[:: as_int(split_size)]
        return tuple(pick(x, dim, rows[start : start + split_size]) for start in starts)
    ends = list(itertools.accumulate(map(as_int, split_size), initial=0))
    if ends[-1] != len(rows):
        raise Misfit
    return tuple(pick(x, dim, rows[start:end]) for start, end in itertools.pairwise(ends))


def _tensor_split(x: Any, chunks: Any, dim: Any = 0) -> tuple[Tensor, ...]:
    if type(chunks) is not tuple:
        return _chunk(x, chunks, dim)
    rows, ends = range(length_along(x, dim)), (0, *chunks, None)
    return tuple(pick(x, dim, rows[start:end]) for start, end in itertools.pairwise(ends))


def _chunk(x: Any, chunks: Any, dim: Any = 0) -> tuple[Tensor, ...]:
    # Code that asks for equal parts may rely on getting them.
    if length_along(x, dim) % as_int(chunks):
        raise Misfit
    return _split(x, length_along(x, dim) // chunks, dim)


def unbind(x: Any, dim: Any = 0) -> tuple[Tensor, ...]:
    along = axis(dim, as_tensor(x).rank)
    shape = x.shape[:along] + x.shape[along + 1 :]
    return tuple(part._replace(shape=shape) for part in _split(x, 1, dim))


def _flip(x: Any, *dim0: Any, dims: Any = None, dim: Any = None) -> Tensor:
    """torch takes the dimensions one by one or as `dims`, and NumPy as `axis`."""
    for each in as_shape(dim0 or [dim if dims is None else dims]):
        x = pick(x, each, range(_long(x, each))[::-1])
    return as_tensor(x)


def _rot90(x: Any, turns: Any = 1, dims: Any = (0, 1)) -> Tensor:
    for _ in range(as_int(turns) % 4):
        x = transpose(_flip(x, dims[1]), *dims)
    return as_tensor(x)


def _roll(x: Any, shifts: Any, dims: Any = None) -> Tensor:
    if dims is None:
        return reshape(_roll(reshape(x, -1), shifts, 0), x.shape)
    for shift, dim in zip(as_shape([shifts]), as_shape([dims]), strict=True):
        size = _long(x, dim)
        x = pick(x, dim, [(row - shift) % size for row in range(size)])
    return as_tensor(x)


def _tile(x: Any, *repeats: Any) -> Tensor:
    tensor, counts = as_tensor(x), as_shape(repeats)
    tensor = reshape(tensor, (1,) * (len(counts) - tensor.rank) + tensor.shape)
    for dim, count in enumerate(counts, -len(counts)):
        tensor = cat((tensor,) * element_count((count,)), dim)
    return tensor


def _repeat(x: Any, *repeats: Any) -> Tensor:
    if len(as_shape(repeats)) < as_tensor(x).rank:
        raise Misfit
    return _tile(x, *repeats)


def _repeat_interleave(x: Any, repeats: Any, dim: Any = None) -> Tensor:
    x, dim = (reshape(x, -1), 0) if dim is None else (x, dim)
    count = element_count((length_along(x, dim), as_int(repeats)))
    return pick(x, dim, [row // repeats for row in range(count)])


_SOURCE_ROWS: dict[str, Callable[[int, int], int]] = {
    "constant": lambda row, size: row if 0 <= row < size else size,
    "replicate": lambda row, size: min(max(row, 0), size - 1),
    "circular": operator.mod,
    "reflect": lambda row, size: size - 1 - abs(size - 1 - abs(row)),
}
"""Which row each mode of padding copies. The row after the last one holds the constant."""


def _pad(x: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Tensor:
    tensor, widths = as_tensor(x), as_shape([pad])
    if mode not in _SOURCE_ROWS:
        raise OutOfReach(f"padding in the mode {mode!r}")
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        size, dim = length_along(tensor, -back), tensor.rank - back
        element_count((size + before + after,))
        border = filled((*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :]), value or 0.0)
        rows = [_SOURCE_ROWS[mode](row, size) for row in range(-before, size + after)]
        if min(rows) < 0:
            raise Misfit
        tensor = pick(cat((tensor, border), dim), dim, rows)
    return tensor


def _unfold(x: Any, dim: Any, length: Any, step: Any) -> Tensor:
    tensor = as_tensor(x)
    along, shape, steps = axis(dim, tensor.rank), list(tensor.shape), list(strides(tensor.shape))
    shape[along] = (shape[along] - as_int(length)) // as_int(step) + 1
    steps.append(steps[along])
    steps[along] *= step
    return taken(tensor, (*shape, length), offsets((*shape, length), tuple(steps)))


def on_rows(x: Any, dim: Any, change: Callable[[list[float]], Any]) -> Tensor:
    """Applies `change` to each row along the dimension."""
    size, tensor = _long(x, dim), transpose(x, dim, -1)
    starts = range(0, len(tensor.data), size)
    data = [number for start in starts for number in change(tensor.data[start : start + size])]
    return transpose(Tensor((*tensor.shape[:-1], len(data) // len(starts)), data), dim, -1)


def _scan(combine: Callable[[float, float], float]) -> Callable[..., Tensor]:
    return lambda x, dim: on_rows(x, dim, lambda row: itertools.accumulate(row, combine))


def _diff(x: Any, n: Any = 1, dim: Any = -1, prepend: Any = None, append: Any = None) -> Tensor:
    result = cat(tuple(each for each in (prepend, x, append) if each is not None), dim)
    for _ in range(as_int(n)):
        result = on_rows(result, dim, lambda row: map(operator.sub, row[1:], row))
    return result


def _argsort(x: Any, dim: Any = -1, descending: Any = False, *, stable: Any = False) -> Tensor:
    def order(row: list[float]) -> list[int]:
        return sorted(range(len(row)), key=row.__getitem__, reverse=bool(descending))

    return on_rows(x, dim, order)


def _sort(x: Any, dim: Any = -1, descending: Any = False, *, stable: Any = False) -> Any:
    order = _argsort(x, dim, descending)
    return gather(x, dim, order), order


def _median(x: Any, dim: Any, keepdim: Any = False) -> Any:
    middle = (length_along(x, dim) - 1) // 2
    return tuple((_split(e, 1, dim) if keepdim else unbind(e, dim))[middle] for e in _sort(x, dim))


def _cummax(x: Any, dim: Any) -> Any:
    def leaders(row: list[float]) -> Any:
        return itertools.accumulate(range(len(row)), lambda a, b: a if row[a] > row[b] else b)

    order = on_rows(x, dim, leaders)
    return gather(x, dim, order), order


def _topk(x: Any, k: Any, dim: Any = -1, largest: Any = True, sorted: Any = True) -> Any:
    # To take every element is to take nothing away.
    if as_int(k) >= length_along(x, dim):
        raise Misfit
    return tuple(pick(each, dim, range(k)) for each in _sort(x, dim, largest))


def _triangle(x: Any, keeps: Callable[[int], bool]) -> Tensor:
    tensor = as_tensor(x)
    above = offsets(tensor.shape, (*[0] * (tensor.rank - 2), -1, 1))
    pairs = zip(tensor.data, above, strict=True)
    return tensor._replace(data=[number if keeps(height) else 0.0 for number, height in pairs])


def _triangle_indices(op: str, height: Any, width: Any, offset: Any = 0) -> Tensor:
    kept = OPERATIONS[op](filled(as_shape((height, width)), 1.0), offset).data
    pairs = itertools.compress(itertools.product(range(height), range(width)), kept)
    return transpose(from_nested(list(pairs)), 0, 1)


def _interpolate(
    x: Any, size: Any = None, scale_factor: Any = None, mode: Any = "nearest"
) -> Tensor:
    if mode != "nearest":
        raise OutOfReach(f"interpolation in the mode {mode!r}")
    if as_tensor(x).rank < 3:
        raise Misfit
    for dim, old in enumerate(x.shape[2:], 2):
        given = size or scale_factor
        new = (given[dim - 2] if type(given) is tuple else given) * (1 if size else old)
        if new % old:
            raise Misfit
        x = _repeat_interleave(x, int(new // old), dim)
    return as_tensor(x)


def _glu(x: Any, dim: Any = -1) -> Any:
    return pointwise(lambda value, gate: value / (1 + math.exp(-gate)), _chunk(x, 2, dim))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "cat": cat,
    "stack": stack,
    "hstack": lambda tensors: cat(tensors, int(as_tensor(tensors[0]).rank > 1)),
    "vstack": lambda tensors: (cat if as_tensor(tensors[0]).rank > 1 else stack)(tensors),
    "split": _split,
    "tensor_split": _tensor_split,
    "chunk": _chunk,
    "unbind": unbind,
    "flip": _flip,
    "fliplr": lambda x: _flip(x, 1),
    "flipud": lambda x: _flip(x, 0),
    "rot90": _rot90,
    "roll": _roll,
    "tile": _tile,
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "interpolate": _interpolate,
    "glu": _glu,
    "tril_indices": functools.partial(_triangle_indices, "tril"),
    "triu_indices": functools.partial(_triangle_indices, "triu"),
    "pad": _pad,
    "unfold": _unfold,
    "cumsum": _scan(operator.add),
    "cumprod": _scan(operator.mul),
    "logcumsumexp": _scan(lambda a, b: max(a, b) + math.log1p(math.exp(-abs(a - b)))),
    "diff": _diff,
    "argsort": _argsort,
    "sort": _sort,
    "topk": _topk,
    "median": _median,
    "cummax": _cummax,
    "tril": lambda x, diagonal=0: _triangle(x, lambda height: height <= as_int(diagonal)),
    "triu": lambda x, diagonal=0: _triangle(x, lambda height: height >= as_int(diagonal)),
}
