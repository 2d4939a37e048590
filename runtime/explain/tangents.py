"""Backwards that pass gradients in the tangent space of a rotation or pose.

Lie-group libraries store an element as translation, quaternion (x, y, z, w) and scale, each if the
group has it. Its gradient is for a small motion from the left, and is padded with one zero.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.runtime.explain.approximation import gap_of
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.differentiable import Differentiable, Gradients, Points
from gradlint.runtime.numerics.formula import judge
from gradlint.runtime.numerics.judgement import Agreement
from gradlint.runtime.numerics.vectors import flatten, unflatten
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.replay.rounding import rounding_tolerance

_QUATERNION_AT = {4: 0, 5: 0, 7: 3, 8: 3}
"""By the size of the last axis: a rotation, with a scale, with a translation, with both."""


def exact_in_tangent_space(replay: Replay, indices: Sequence[int]) -> list[int]:
    """The inputs, among `indices`, whose gradient is right in the tangent space of a rotation."""
    with contextlib.suppress(ReplayError):
        function = InTangentSpace(replay)
        if function.has_group:
            return [index for index in indices if _agrees(function, index)]
    return []


def _agrees(function: Differentiable, index: int) -> bool:
    judgement = judge(function, index, thorough=False)
    is_close = judgement.result is Agreement.DISAGREES and (
        gap_of(judgement) <= tolerances.APPROXIMATE
    )
    return judgement.result is Agreement.AGREES or is_close


class InTangentSpace(Differentiable):
    """The call, with its gradients turned from that convention into plain ones."""

    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self._replay, self.points, self.precision = replay, replay.points, replay.precision
        tolerance = rounding_tolerance(replay.call)
        self._outputs = [output.detach() for output in replay.run().outputs]
        self._output_motions = [_motions(output, tolerance) for output in self._outputs]
        self._motions = {
            index: motions
            for index, point in self.points.items()
            if (motions := _motions(point, tolerance)) is not None
            and not replay.claim(index)[..., -1].any()
        }
        self.has_group = bool(self._motions) or any(m is not None for m in self._output_motions)

    def values(self, moved: Points) -> Tensor:
        return self._replay.values(moved)

    def output_sizes(self) -> list[int]:
        return self._replay.output_sizes()

    def vjp(self, cotangent: Tensor) -> Gradients:
        parts = zip(unflatten(cotangent, self._outputs), self._output_motions, strict=True)
        incoming = [
            part if motions is None else torch.nn.functional.pad(_times(motions, part), (0, 1))
            for part, motions in parts
        ]
        gradients = self._replay.vjp(flatten(incoming))
        for index, motions in self._motions.items():
            if (gradient := gradients[index]) is not None:
                gradients[index] = _times(torch.linalg.pinv(motions), gradient[..., :-1])
        return gradients

    def constrain(self, index: int, direction: Tensor) -> Tensor:
        direction = self._replay.constrain(index, direction)
        if (motions := self._motions.get(index)) is None:
            return direction
        return _times(torch.linalg.pinv(motions) @ motions, direction)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors.to(matrices.dtype).unsqueeze(-1)).squeeze(-1).to(vectors.dtype)


def _motions(elements: Tensor, tolerance: float) -> Tensor | None:
    """For each element, a row for each generator: how it moves. None if they are of no group."""
    is_plain = elements.is_floating_point() and elements.layout == torch.strided
    size = elements.shape[-1] if is_plain and elements.dim() and elements.numel() else 0
    if (at := _QUATERNION_AT.get(size)) is None or not elements.isfinite().all():
        return None
    elements = elements.double()
    shift, vector, real, scale = elements.tensor_split((at, at + 3, at + 4), -1)
    if ((elements[..., at : at + 4].norm(dim=-1) - 1).abs() > tolerance).any():
        return None
    rows = elements.new_zeros(*elements.shape[:-1], size - 1, size)
    for n, axis in enumerate(torch.eye(3, dtype=elements.dtype, device=elements.device)):
        axis = axis.expand_as(vector)
        rows[..., at + n, at : at + 3] = (real * axis + torch.linalg.cross(axis, vector)) / 2
        rows[..., at + n, at + 3] = -vector[..., n] / 2
        if at:
            rows[..., n, n] = 1
            rows[..., at + n, :at] = torch.linalg.cross(axis, shift)
    if scale.shape[-1]:
        rows[..., -1, :at], rows[..., -1, -1:] = shift, scale
    return rows
