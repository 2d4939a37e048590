"""Operations on sliding windows: convolutions and their gradients, pooling, `unfold`, `fold`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from gradlint.static.derive.reductions import affine
from gradlint.static.derive.tensor import (
    Misfit,
    Shape,
    Tensor,
    as_int,
    as_shape,
    as_tensor,
    element_count,
    strides,
)

_MAX_PRODUCTS = 20_000


class _Window(NamedTuple):
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def output(self, sizes: Shape) -> Shape:
        return tuple(
            (size + 2 * pad - gap * (width - 1) - 1) // step + 1
            for size, width, step, pad, gap in zip(sizes, *self, strict=True)
        )


def _per_axis(count: int, setting: Any) -> Shape:
    given = as_shape([setting])
    return given * count if len(given) == 1 else given


def _window(count: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> _Window:
    kernel, dilation = _per_axis(count, kernel), _per_axis(count, dilation)
    if padding == "same":
        spans = [gap * (width - 1) for gap, width in zip(dilation, kernel, strict=True)]
        padding = tuple(span / 2 if span % 2 else span // 2 for span in spans)
    padding = _per_axis(count, 0 if padding == "valid" else padding)
    return _Window(kernel, _per_axis(count, stride), padding, dilation)


@functools.lru_cache(maxsize=256)
def _taps(sizes: Shape, window: _Window) -> list[tuple[int, int, int]]:
    """In one channel: the offsets in the output, the input and the kernel that meet."""
    output, steps, found = window.output(sizes), strides(sizes), []
    element_count(output + window.kernel)
    positions, cells = (itertools.product(*map(range, each)) for each in (output, window.kernel))
    for (target, at), (cell, within) in itertools.product(enumerate(positions), enumerate(cells)):
        axes = zip(at, within, *window[1:], strict=True)
        source = [start * step - pad + inner * gap for start, inner, step, pad, gap in axes]
        if all(0 <= index < size for index, size in zip(source, sizes, strict=True)):
            found.append((target, sum(map(operator.mul, source, steps)), cell))
    return found


@functools.lru_cache(maxsize=64)
def _products(x: Shape, weight: Shape, window: _Window, groups: int) -> list[tuple[int, int, int]]:
    """For each product in a convolution: its offsets in the output, the input and the weight."""
    (batch, channels), (filters, depth), taps = x[:2], weight[:2], _taps(x[2:], window)
    if channels != depth * groups or filters % groups:
        raise Misfit
    if batch * filters * depth * len(taps) > _MAX_PRODUCTS:
        raise Misfit
    areas, found = [math.prod(each) for each in (window.output(x[2:]), x[2:], weight[2:])], []
    for item, out, within in itertools.product(range(batch), range(filters), range(depth)):
        channel = out // (filters // groups) * depth + within
        planes = (item * filters + out, item * channels + channel, out * depth + within)
        first, second, third = map(operator.mul, planes, areas)
        found += [(first + target, second + source, third + cell) for target, source, cell in taps]
    return found


def _convolved(count: int, operands: list[Any], wanted: int, *settings: Any) -> Tensor:
    """A convolution ties its output, input and weight together, and each is computed from the
    other two in the same way. Of the `wanted` one, `operands` holds at most the shape."""
    shapes = [each if at == wanted else as_tensor(each).shape for at, each in enumerate(operands)]
    (_, x, weight), (stride, padding, dilation, groups) = shapes, settings
    if not len(x) == len(weight) == count + 2:
        raise Misfit
    window = _window(count, weight[2:], stride, padding, dilation)
    output = (x[0], weight[0], *window.output(x[2:]))
    if shapes[0] not in (None, output):
        raise Misfit
    shape, (one, other) = shapes[wanted] or output, (at for at in range(3) if at != wanted)
    data, left, right = [0.0] * element_count(shape), operands[one].data, operands[other].data
    for product in _products(x, weight, window, as_int(groups)):
        data[product[wanted]] += left[product[one]] * right[product[other]]
    return Tensor(shape, data)


def _conv(
    count: int,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Any:
    result = _convolved(count, [None, x, weight], 0, stride, padding, dilation, groups)
    return affine(result, None, bias)


def _conv_transpose(
    count: int,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Any:
    window = _window(count, as_tensor(weight).shape[2:], stride, padding, dilation)
    axes = zip(as_tensor(x).shape[2:], _per_axis(count, output_padding), *window, strict=True)
    sizes = [(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, extra, k, s, p, d in axes]
    shape = (x.shape[0], weight.shape[1] * as_int(groups), *sizes)
    result = _convolved(count, [x, shape, weight], 1, stride, padding, dilation, groups)
    return affine(result, None, bias)


def _conv_gradient(
    count: int,
    wanted: int,
    x: Any,
    weight: Any,
    grad_output: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:
    return _convolved(count, [grad_output, x, weight], wanted, stride, padding, dilation, groups)


def _pool(
    count: int, averages: bool, x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0
) -> Tensor:
    window = _window(count, kernel_size, stride or kernel_size, padding)
    planes, sizes = as_tensor(x).shape[:2], as_tensor(x).shape[2:]
    shape, areas = (
        planes + window.output(sizes),
        (math.prod(window.output(sizes)), math.prod(sizes)),
    )
    groups: list[list[float]] = [[] for _ in range(element_count(shape))]
    for plane, (target, source, _) in itertools.product(
        range(math.prod(planes)), _taps(sizes, window)
    ):
        groups[plane * areas[0] + target].append(x.data[plane * areas[1] + source])
    cells = math.prod(window.kernel)
    return Tensor(shape, [sum(group) / cells if averages else max(group) for group in groups])


def _adaptive_average(count: int, x: Any, kept: Any) -> Tensor:
    sizes = list(zip(as_tensor(x).shape[2:], _per_axis(count, kept), strict=True))
    if any(old % new for old, new in sizes):
        raise Misfit
    return _pool(count, True, x, tuple(old // new for old, new in sizes))


def _columns(image: Shape, window: _Window) -> tuple[Shape, list[tuple[int, int]]]:
    """The shape of the unfolded image, and the offsets in it and in the image that correspond."""
    cells, length = math.prod(window.kernel), math.prod(window.output(image[2:]))
    return (image[0], image[1] * cells, length), [
        ((plane * cells + cell) * length + target, plane * math.prod(image[2:]) + source)
        for plane in range(image[0] * image[1])
        for target, source, cell in _taps(image[2:], window)
    ]


def _unfold(x: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    shape, pairs = _columns(as_tensor(x).shape, _window(2, kernel_size, stride, padding, dilation))
    data = [0.0] * element_count(shape)
    for column, pixel in pairs:
        data[column] = x.data[pixel]
    return Tensor(shape, data)


def _fold(
    x: Any, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    window = _window(2, kernel_size, stride, padding, dilation)
    batch, rows, _ = as_tensor(x).shape
    image = (batch, rows // math.prod(window.kernel), *_per_axis(2, output_size))
    data, (shape, pairs) = [0.0] * element_count(image), _columns(image, window)
    if shape != x.shape:
        raise Misfit
    for column, pixel in pairs:
        data[pixel] += x.data[column]
    return Tensor(image, data)


OPERATIONS: dict[str, Callable[..., Any]] = {"im2col": _unfold, "fold": _fold}
for _count in (1, 2, 3):
    OPERATIONS |= {
        f"conv{_count}d": functools.partial(_conv, _count),
        f"conv_transpose{_count}d": functools.partial(_conv_transpose, _count),
        f"grad.conv{_count}d_input": functools.partial(_conv_gradient, _count, 1),
        f"grad.conv{_count}d_weight": functools.partial(_conv_gradient, _count, 2),
        f"avg_pool{_count}d": functools.partial(_pool, _count, True),
        f"adaptive_avg_pool{_count}d": functools.partial(_adaptive_average, _count),
        f"max_pool{_count}d": functools.partial(_pool, _count, False),
    }
