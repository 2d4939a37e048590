"""Factors that are not unique: a root's rotation, an eigenvector's phase, a null space's basis.

No loss can rightly depend on which one forward picks, so backward leaves that part out.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from gradlint.runtime.explain.approximation import leniently
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude
from gradlint.runtime.numerics.differences import slope_and_bend
from gradlint.runtime.numerics.differentiable import Differentiable, Gradients, Points
from gradlint.runtime.numerics.formula import judge
from gradlint.runtime.numerics.judgement import Agreement
from gradlint.runtime.numerics.step_search import QUICK_STEP
from gradlint.runtime.numerics.vectors import flatten, inner, real_size, unflatten
from gradlint.runtime.replay.replay import Replay

_Map = Callable[[Tensor], Tensor]


def is_exact_where_unique(replay: Replay, index: int) -> bool:
    unique = unique_part_of(replay, index)
    return bool(unique and leniently(judge(unique, index, thorough=False)) is Agreement.AGREES)


def unique_part_of(replay: Replay, index: int) -> Differentiable | None:
    """None if no output is a factor of this input with any freedom."""
    matrix = replay.points[index]
    if matrix.dim() < 2:
        return None
    is_symmetric = matrix.shape[-1] == matrix.shape[-2] and _is_near(matrix, matrix.mH)
    outputs = [output.detach() for output in replay.run().outputs]
    maps = [(_unique_part if is_symmetric else _span)(output, matrix) for output in outputs]
    return (
        _UniquePart(replay, index if is_symmetric else None, outputs, maps) if any(maps) else None
    )


def loss_ignores_freedom(replay: Replay, unique: Differentiable, index: int) -> bool:
    """Whether the gradient is the true one for the incoming gradient of the real step."""
    if (real := replay.real_cotangent) is None:
        return False
    direction = unique.direction(index, seed=0)
    slope, _ = slope_and_bend(replay, {index: direction}, QUICK_STEP)
    measured, claimed = inner(real, slope), inner(replay.vjp(real.clone())[index], direction)
    return abs(claimed - measured) < tolerances.APPROXIMATE * abs(measured)


def _unique_part(output: Tensor, matrix: Tensor) -> _Map | None:
    is_alike = output.layout == torch.strided and output.dtype == matrix.dtype
    if not is_alike or output.shape[-matrix.dim() :] != matrix.shape:
        return None
    square, identity = _square(output), torch.eye(matrix.shape[-1]).to(matrix)
    if output.is_complex() and _is_near(square, identity):
        return lambda vectors: (vectors * vectors.conj()).real
    is_unique = any(_is_near(output, each) for each in (output.mH, output.tril(), output.triu()))
    is_root = _is_near(square, matrix) or _is_near(square @ matrix, identity)
    return _square if is_root and not is_unique else None


def _span(output: Tensor, matrix: Tensor) -> _Map | None:
    """For an orthonormal basis of the matrix's null space, the map to its projector, which is
    unique."""
    is_alike = output.layout == torch.strided and output.dtype == matrix.dtype
    if not is_alike or output.shape[:-1] != (*matrix.shape[:-2], matrix.shape[-1]):
        return None
    is_basis = _is_near(output.mH @ output, torch.eye(output.shape[-1]).to(matrix))
    is_null = magnitude(matrix @ output) <= tolerances.SOLVER * magnitude(matrix)
    return _square if is_basis and is_null else None


def _square(root: Tensor) -> Tensor:
    return root @ root.mH


def _is_near(first: Tensor, second: Tensor) -> bool:
    return distance(first, second.expand_as(first)) <= tolerances.SOLVER * magnitude(first)


class _UniquePart(Differentiable):
    """The call, followed by what removes the freedom from its outputs."""

    def __init__(
        self, replay: Replay, symmetric: int | None, outputs: list[Tensor], maps: list[_Map | None]
    ) -> None:
        """`symmetric` is the input that stays so."""
        super().__init__()
        self._replay, self._symmetric, self._outputs, self._maps = replay, symmetric, outputs, maps
        self.points, self.precision = replay.points, replay.precision

    def _mapped(self, outputs: list[Tensor]) -> list[Tensor]:
        return [each(o) if each else o for o, each in zip(outputs, self._maps, strict=True)]

    def values(self, moved: Points) -> Tensor:
        return flatten(self._mapped([o.detach() for o in self._replay.run(moved).outputs]))

    def output_sizes(self) -> list[int]:
        return list(map(real_size, self._mapped(self._outputs)))

    def vjp(self, cotangent: Tensor) -> Gradients:
        with torch.enable_grad():
            outputs = [output.clone().requires_grad_() for output in self._outputs]
            mapped = self._mapped(outputs)
            incoming = torch.autograd.grad(mapped, outputs, unflatten(cotangent, mapped))
        return self._replay.vjp(flatten(incoming))

    def constrain(self, index: int, direction: Tensor) -> Tensor:
        return (direction + direction.mH) / 2 if index == self._symmetric else direction
