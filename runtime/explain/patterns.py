"""The pattern of a confirmed mismatch."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.numerics.comparison import Comparison, compare
from gradlint.runtime.numerics.differentiable import Differentiable, Gradients
from gradlint.runtime.numerics.judgement import Judgement

_MOST_OUTPUTS = 8


@dataclass(frozen=True)
class Pattern:
    name: str
    factor: float | None = None
    other_input: int | None = None
    output: int | None = None


def pattern_of(judgement: Judgement, comparison: Comparison, wrong: Container[int]) -> Pattern:
    """`wrong` are all the inputs whose gradients are."""
    function, (index,) = comparison.function, judgement.indices
    point, gradients = function.points[index], [vjps[index] for vjps in comparison.vjps]
    for other, other_point in function.points.items():
        # The terms of a sum have one gradient, so a right one says nothing of a swap.
        is_alike = other != index and other in wrong and other_point.shape == point.shape
        if is_alike and not comparison.is_flat and _agrees_with_input(comparison, other):
            return Pattern("swapped", other_input=other)
    first, second = gradients[:2]
    if first is None or second is None:
        return Pattern("none")
    if not any(comparison.claimed):
        return Pattern("zero")
    if comparison.is_flat:
        return Pattern("spurious")
    if (output := _ignored_output(function, index, comparison)) is not None:
        return Pattern("ignores-output", output=output)
    if judgement.factor is not None and point.numel() > 1:
        return _scaled(judgement.factor)
    if torch.equal(first.to_dense(), second.to_dense()):
        return Pattern("ignores-incoming")
    if judgement.factor is not None:
        return _scaled(judgement.factor)
    is_square = point.dim() >= 2 and point.shape[-1] == point.shape[-2]
    if is_square and comparison.would_agree(_transposed):
        return Pattern("transposed")
    if not compare(function, comparison.measurement, probes=2, shape=torch.abs).disagrees:
        return Pattern("sign-of-incoming")
    return Pattern("formula")


def _ignored_output(function: Differentiable, index: int, comparison: Comparison) -> int | None:
    """The first of the outputs whose gradient backward drops, if it is right for the others."""
    sizes = function.output_sizes()
    if not 1 < len(sizes) <= _MOST_OUTPUTS:
        return None
    incoming = comparison.cotangents[0]
    owners = torch.repeat_interleave(torch.tensor(sizes, device=incoming.device))
    slopes = comparison.measurement.slopes[0].split(sizes)
    ignored = [
        n
        for n, slope in enumerate(slopes)
        if slope.any() and not magnitude(function.vjp(incoming * (owners == n))[index])
    ]
    if not ignored:
        return None
    is_read = ~torch.isin(owners, owners.new_tensor(ignored))
    others = compare(function, comparison.measurement, probes=2, shape=is_read.mul)
    return None if others.disagrees else ignored[0]


def _scaled(factor: float) -> Pattern:
    return Pattern("sign" if math.isclose(factor, -1, rel_tol=1e-2) else "factor", factor)


def _agrees_with_input(comparison: Comparison, other: int) -> bool:
    return comparison.would_agree(lambda vjps, _: vjps[other])


def _transposed(vjps: Gradients, index: int) -> Tensor | None:
    gradient = vjps[index]
    return None if gradient is None else gradient.to_dense().mT
