"""Operations that read or write elements chosen by an index, a slice or a mask."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from gradlint.static.derive.tensor import (
    Misfit,
    Shape,
    Tensor,
    as_int,
    as_tensor,
    axis,
    element_count,
    expand,
    from_nested,
    joint_shape,
    numbered,
    offsets,
    places,
    strides,
    taken,
)

_WHOLE = slice(None)


def _checked(number: float, size: int) -> int:
    if number not in range(-size, size):
        raise Misfit
    return int(number) % size


def _parts(where: Any, rank: int) -> list[Any]:
    """The index as a list, with its ellipsis written out."""
    listed = where if type(where) is tuple else (where,)
    parts = [from_nested(part) if type(part) is tuple else part for part in listed]
    masks = [part for part in parts if isinstance(part, Tensor) and part.is_mask]
    used = sum(part is not None and part is not ... for part in parts)
    spare = rank - used - sum(mask.rank - 1 for mask in masks)
    if spare < 0:
        raise Misfit
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [_WHOLE] * spare
    return parts


def _chosen_by(part: Tensor, shape: Shape, steps: Shape) -> Tensor:
    """The offsets that a tensor selects in the leading dimensions of the shape."""
    # With one index there are no duplicates, and a backward that forgets them would pass.
    if not part.rank or (part.is_mask and part.shape != shape[: part.rank]):
        raise Misfit
    if not part.is_mask:
        return Tensor(part.shape, [_checked(number, shape[0]) * steps[0] for number in part.data])
    kept = itertools.compress(offsets(part.shape, steps[: part.rank]), part.data)
    return Tensor((sum(map(bool, part.data)),), list(kept))


def locate(shape: Shape, where: Any) -> tuple[Shape, list[int]]:
    """The shape of `x[where]`, and the offset in `x` of each of its elements."""
    steps, dim, start = strides(shape), 0, 0
    axes: list[Tensor] = []
    chosen: list[Tensor] = []
    # Where among `axes` each tensor index stands.
    standing: set[int] = set()
    for part in _parts(where, len(shape)):
        if part is None:
            axes.append(Tensor((1,), [0]))
            continue
        if isinstance(part, Tensor):
            chosen.append(_chosen_by(part, shape[dim:], steps[dim:]))
            standing.add(len(axes))
            dim += part.rank - 1 if part.is_mask else 0
        elif isinstance(part, slice):
            rows = range(shape[dim])[part]
            axes.append(Tensor((element_count((len(rows),)),), [row * steps[dim] for row in rows]))
        else:
            start += _checked(as_int(part), shape[dim]) * steps[dim]
        dim += 1
    if chosen:
        joint = joint_shape([each.shape for each in chosen])
        columns = zip(*(expand(each, joint).data for each in chosen), strict=True)
        axes.insert(min(standing) if len(standing) == 1 else 0, Tensor(joint, [*map(sum, columns)]))
    points = itertools.product(*(each.data for each in axes))
    return sum((each.shape for each in axes), ()), [start + int(sum(point)) for point in points]


def _along(x: Any, dim: Any, part: Any) -> tuple[Any, ...]:
    """The index that applies `part` to one dimension."""
    return (*[_WHOLE] * axis(dim, as_tensor(x).rank), part)


def _index(x: Any, where: Any) -> Any:
    if type(x) is tuple:
        return x[where] if isinstance(where, slice) else x[axis(where, len(x))]
    return taken(as_tensor(x), *locate(as_tensor(x).shape, where))


def pick(x: Any, dim: Any, rows: Sequence[int]) -> Tensor:
    """The given rows of a tensor along one dimension."""
    tensor, index = as_tensor(x), Tensor((element_count((len(rows),)),), list(rows))
    return taken(tensor, *locate(tensor.shape, _along(x, dim, index)))


def _written(x: Any, targets: Sequence[int], values: Sequence[float], adds: bool = False) -> Tensor:
    tensor = as_tensor(x)
    data = list(tensor.data)
    for target, number in zip(targets, values, strict=True):
        data[target] = data[target] + number if adds else number
    return tensor._replace(data=data)


def _assign(x: Any, where: Any, value: Any, accumulate: Any = False) -> Tensor:
    shape, targets = locate(as_tensor(x).shape, where)
    source = as_tensor(value)
    # torch drops leading dimensions of size 1 from what is assigned.
    while source.rank > len(shape) and source.shape[0] == 1:
        source = source._replace(shape=source.shape[1:])
    return _written(x, targets, expand(source, shape).data if targets else [], bool(accumulate))


def _rows(index: Any) -> Tensor:
    if as_tensor(index).rank != 1 or index.is_mask:
        raise Misfit
    return as_tensor(index)


def _put_rows(x: Any, dim: Any, index: Any, source: Any, adds: bool, alpha: Any = 1) -> Tensor:
    shape, targets = locate(as_tensor(x).shape, _along(x, dim, _rows(index)))
    if as_tensor(source).shape != shape:
        raise Misfit
    return _written(x, targets, [alpha * number for number in source.data], adds)


def _narrow(x: Any, dim: Any, start: Any, length: Any) -> Tensor:
    size = as_tensor(x).shape[axis(dim, as_tensor(x).rank)]
    first = _checked(as_int(start), size)
    return pick(x, dim, range(first, first + as_int(length)))


def _pointed_at(tensor: Tensor, dim: Any, index: Tensor) -> list[int]:
    """The offset in `tensor` that each element of a `gather` or `scatter` index points at."""
    along, steps = axis(dim, tensor.rank), strides(tensor.shape)
    others = [(*shape[:along], *shape[along + 1 :]) for shape in (tensor.shape, index.shape)]
    if index.is_mask or index.rank != tensor.rank or others[0] != others[1]:
        raise Misfit
    if any(number not in range(tensor.shape[along]) for number in index.data):
        raise Misfit
    starts = offsets(index.shape, (*steps[:along], 0, *steps[along + 1 :]))
    return [start + int(n) * steps[along] for start, n in zip(starts, index.data, strict=True)]


def gather(x: Any, dim: Any, index: Any) -> Tensor:
    tensor, index = as_tensor(x), as_tensor(index)
    return taken(tensor, index.shape, _pointed_at(tensor, dim, index))


def _scatter(
    x: Any, dim: Any, index: Any, src: Any = None, *, value: Any = None, adds: bool = False
) -> Tensor:
    index, source = as_tensor(index), as_tensor(value if src is None else src)
    targets = _pointed_at(as_tensor(x), dim, index)
    # Callers of a plain scatter see to it that no element is written twice.
    is_ambiguous = not adds and len(set(targets)) < len(targets)
    if is_ambiguous or (source.rank and source.shape != index.shape):
        raise Misfit
    return _written(x, targets, expand(source, index.shape).data, adds)


def _nonzero(x: Any, *, as_tuple: Any = False) -> Any:
    points = itertools.product(*map(range, as_tensor(x).shape))
    rows = list(itertools.compress(points, x.data))
    if not rows or not x.rank:
        raise Misfit
    return tuple(map(from_nested, zip(*rows, strict=True))) if as_tuple else from_nested(rows)


def _masked_scatter(x: Any, where: Any, source: Any) -> Tensor:
    targets = [at for at, is_set in enumerate(expand(as_tensor(where), x.shape).data) if is_set]
    return _written(x, targets, as_tensor(source).data[: len(targets)])


def _bincount(index: Any, *, minlength: Any = 0) -> Tensor:
    count = element_count((max(int(max(_rows(index).data)) + 1, as_int(minlength)),))
    return Tensor((count,), [float(index.data.count(label)) for label in range(count)])


def _diagonal(x: Any, offset: Any = 0, dim1: Any = 0, dim2: Any = 1) -> Tensor:
    tensor = as_tensor(x)
    down, across, steps = axis(dim1, tensor.rank), axis(dim2, tensor.rank), strides(tensor.shape)
    row, column = max(-as_int(offset), 0), max(offset, 0)
    others = [dim for dim in range(tensor.rank) if dim not in (down, across)]
    length = min(tensor.shape[down] - row, tensor.shape[across] - column)
    shape = (*(tensor.shape[dim] for dim in others), length)
    walk = offsets(shape, (*(steps[dim] for dim in others), steps[down] + steps[across]))
    start = row * steps[down] + column * steps[across]
    return taken(tensor, shape, [start + each for each in walk])


def _diag_embed(x: Any, offset: Any = 0) -> Tensor:
    tensor = as_tensor(x)
    side = tensor.shape[-1] + abs(as_int(offset))
    shape = (*tensor.shape[:-1], side, side)
    targets = places(_diagonal(numbered(shape), offset, -2, -1))
    return _written(Tensor(shape, [0.0] * math.prod(shape)), targets, tensor.data)


def _diag(x: Any, diagonal: Any = 0) -> Tensor:
    if as_tensor(x).rank > 2:
        raise Misfit
    return _diag_embed(x, diagonal) if as_tensor(x).rank == 1 else _diagonal(x, diagonal)


def _trace(x: Any) -> Tensor:
    if as_tensor(x).rank != 2:
        raise Misfit
    return Tensor((), [sum(_diagonal(x).data)])


def _fill_diagonal(x: Any, fill_value: Any) -> Tensor:
    targets = places(_diagonal(numbered(as_tensor(x).shape)))
    return _written(x, targets, as_tensor(fill_value).data * len(targets))


def _slice(start: Any, stop: Any, step: Any) -> slice:
    return slice(*(None if each is None else as_int(each) for each in (start, stop, step)))


def _through_view(x: Any, view: Any, value: Any) -> Tensor:
    if as_tensor(value).shape != as_tensor(view).shape:
        raise Misfit
    return _written(x, places(view), as_tensor(value).data)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "slice": _slice,
    "index": _index,
    "assign": _assign,
    "index_put": _assign,
    "select": lambda x, dim, row: _index(x, _along(x, dim, as_int(row))),
    "narrow": _narrow,
    "index_select": lambda x, dim, index: _index(x, _along(x, dim, _rows(index))),
    "index_add": lambda x, dim, index, source, alpha=1: _put_rows(
        x, dim, index, source, True, alpha
    ),
    "index_copy": lambda x, dim, index, source: _put_rows(x, dim, index, source, False),
    "index_fill": lambda x, dim, index, value: _assign(x, _along(x, dim, _rows(index)), value),
    "masked_select": lambda x, where: _index(x, expand(where, x.shape)._replace(is_mask=True)),
    "masked_scatter": _masked_scatter,
    "nonzero": _nonzero,
    "bincount": _bincount,
    "embedding": lambda index, weight: _index(weight, as_tensor(index)._replace(is_mask=False)),
    "gather": gather,
    "take_along_dim": lambda x, index, dim: gather(x, dim, index),
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, src: _scatter(x, dim, index, src, adds=True),
    "diagonal": _diagonal,
    "diag_embed": _diag_embed,
    "diag": _diag,
    "trace": _trace,
    "fill_diagonal": _fill_diagonal,
    # A write through a view. The view is made of `numbered(x)`, to show where its elements lie.
    "numbered": lambda x: numbered(as_tensor(x).shape),
    "write_view": _through_view,
    "read_view": lambda x, view: taken(as_tensor(x), view.shape, places(view)),
}
