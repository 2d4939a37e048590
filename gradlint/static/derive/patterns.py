"""Operations that a pattern such as `b (h d) -> b h d` describes: einops, and pixel shuffles."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

from gradlint.static.derive.axes import stack
from gradlint.static.derive.products import contract
from gradlint.static.derive.reductions import mean, reduce
from gradlint.static.derive.shapes import reshape
from gradlint.static.derive.tensor import (
    Misfit,
    OutOfReach,
    Tensor,
    as_int,
    as_tensor,
    expand,
    permute,
)

_REDUCTIONS: dict[str, Callable[[list[float]], float]] = {
    "sum": sum,
    "mean": mean,
    "max": max,
    "min": min,
    "prod": math.prod,
}


@functools.lru_cache(maxsize=256)
def _groups(side: str, spare: int) -> list[list[str]]:
    """The axes in each dimension. The ellipsis stands for `spare` axes, and `1` for none."""
    written = side.replace("...", " ".join(f"_{back}" for back in range(spare, 0, -1)))
    dimensions = re.findall(r"\([^)]*\)|\w+", written)
    return [[name for name in re.findall(r"\w+", each) if name != "1"] for each in dimensions]


def _spare(side: str, x: Any) -> int:
    return as_tensor(x).rank - len(_groups(side, 0)) if "..." in side else 0


def _rearranged(x: Any, pattern: Any, reduction: Any = None, /, **lengths: Any) -> Tensor:
    tensor = stack(x) if type(x) is tuple else as_tensor(x)
    left, right = pattern.split("->")
    before, after = (_groups(side, _spare(left, tensor)) for side in (left, right))
    held, wanted = ([name for group in side for name in group] for side in (before, after))
    numbers = [name for name in held + wanted if name.isdigit()]
    if len(set(numbers)) < len(numbers):
        raise OutOfReach("an einops pattern that repeats a number")
    sizes = {name: as_int(size) for name, size in lengths.items()} | {n: int(n) for n in numbers}
    for group, size in zip(before, tensor.shape, strict=True):
        rest = size // math.prod(sizes.get(name, 1) for name in group)
        sizes |= {name: rest for name in group if name not in sizes}
    if not set(wanted) <= set(sizes):
        raise Misfit
    tensor = reshape(tensor, tuple(sizes[name] for name in held))
    if dropped := tuple(dim for dim, name in enumerate(held) if name not in wanted):
        if reduction not in _REDUCTIONS:
            raise OutOfReach(f"the einops reduction {reduction!r}")
        tensor = reduce(_REDUCTIONS[reduction], tensor, dropped)
    kept = [name for name in held if name in wanted]
    tensor = permute(tensor, [kept.index(name) for name in wanted if name in kept])
    tensor = reshape(tensor, tuple(sizes[name] if name in kept else 1 for name in wanted))
    tensor = expand(tensor, tuple(sizes[name] for name in wanted))
    return reshape(tensor, tuple(math.prod(sizes[name] for name in group) for group in after))


def _reduced(x: Any, pattern: Any, reduction: Any, **lengths: Any) -> Tensor:
    return _rearranged(x, pattern, reduction, **lengths)


def _einsum(*arguments: Any) -> Tensor:
    *tensors, pattern = arguments
    left, right = pattern.split("->")
    spare = list(map(_spare, left.split(","), tensors))
    *inputs, output = (
        [name for (name,) in _groups(side, count)]
        for side, count in zip((*left.split(","), right), (*spare, max(spare)), strict=True)
    )
    return contract(inputs, output, tensors)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "einops.rearrange": _rearranged,
    "einops.repeat": _rearranged,
    "einops.reduce": _reduced,
    "einops.einsum": _einsum,
    "pixel_shuffle": lambda x, step: _rearranged(
        x, "... (c i j) h w -> ... c (h i) (w j)", i=step, j=step
    ),
    "pixel_unshuffle": lambda x, step: _rearranged(
        x, "... c (h i) (w j) -> ... (c i j) h w", i=step, j=step
    ),
}
