"""How far apart two results are, when both come from running code and none from differences."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.differentiable import Gradients
from gradlint.runtime.numerics.vectors import norm


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def magnitude(tensor: Tensor | None) -> float:
    """The norm of the finite elements."""
    if tensor is None:
        return 0.0
    tensor = _dense(tensor)
    size = norm(tensor)
    if math.isfinite(size) and size > 1e-15:
        return size
    # Squares overflow and underflow float32 long before the values do.
    return norm(tensor.to(torch.promote_types(tensor.dtype, torch.float64)).nan_to_num(0, 0, 0))


def distance(first: Tensor | None, second: Tensor | None) -> float:
    """None counts as zero. Elements that are not finite on either side do not count."""
    if first is None or second is None:
        return magnitude(second if first is None else first)
    return magnitude(_dense(first) - _dense(second))


def sizes_of(vjps: Gradients) -> dict[int, float]:
    """A yardstick for each gradient. One that cancels to dust is measured against the others."""
    sizes = {index: magnitude(gradient) for index, gradient in vjps.items()}
    floor = tolerances.SMALL_GRADIENT * max(sizes.values(), default=0.0)
    return {index: max(size, floor) for index, size in sizes.items()}


def first_difference(
    found: Gradients, expected: Gradients, sizes: Mapping[int, float], tolerance: float
) -> tuple[int, float] | None:
    """The first input whose two gradients differ, with their relative distance."""
    for index, gradient in expected.items():
        gap, size = distance(found[index], gradient), max(sizes[index], magnitude(gradient))
        if is_finite(gradient) and not is_finite(found[index]):
            return index, math.inf
        if gap > tolerance * size:
            return index, gap / size if size else math.inf
    return None


def is_finite(tensor: Tensor | None) -> bool:
    return tensor is None or bool(_dense(tensor).isfinite().all())
