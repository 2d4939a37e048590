"""Keeps the replays of an input inside its domains, wherever a measurement would move it.

What is measured is then forward after a retraction, and what is claimed follows by the chain rule.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.runtime.numerics.vectors import in_float64
from gradlint.runtime.replay.domains import DOMAINS, restrict

SURFACES = ("symmetric", "lower-triangular", "upper-triangular", "sums-to-one", "unit-norm")
"""The domains that take directions away. The others only bound how far an input can go."""
_BOUNDED = ("positive", "positive-definite")
_SIMPLEX = frozenset({"positive", "sums-to-one"})
_REACH = 8
"""A direction is at most this many times as long as the way to the domain's boundary."""


class Confinement:
    def __init__(self, names: Sequence[str], anchor: Tensor) -> None:
        """`anchor` is the real input, whose rounding errors every other point inherits."""
        self.names, self._anchor = tuple(names), in_float64(anchor)
        self._flat = [DOMAINS[name] for name in names if name != "unit-norm"]

    @property
    def is_left_by_rounding(self) -> bool:
        return "sums-to-one" in self.names

    def constrain(self, point: Tensor, direction: Tensor) -> Tensor:
        """Along the domains, and so short that small steps stay clear of their boundaries."""
        point = in_float64(point)
        domains = [DOMAINS[name] for name in self.names]
        if "positive" in self.names:
            room = _REACH * point.abs()
            direction = direction.clamp(-room, room)
            if "sums-to-one" in self.names:
                # In proportion: an equal share would be too much for the smallest elements.
                excess = direction.sum(-1, keepdim=True) / point.sum(-1, keepdim=True)
                direction = direction - point * excess
        if not _SIMPLEX.issuperset(self.names) or "positive" not in self.names:
            direction = restrict(domains, point, direction)
        if "positive-definite" in self.names and point.numel():
            direction = restrict(domains, point, _clamped_spectrum(point, direction))
        return direction

    def retract(self, point: Tensor) -> Tensor | None:
        """None beyond a boundary."""
        moved = self._flattened(point)
        if "unit-norm" in self.names:
            moved = moved * self._shrinkage(moved)
        moved = moved.to(point.dtype)
        is_inside = all(DOMAINS[n].contains(moved, 1.0) for n in self.names if n in _BOUNDED)
        return moved if is_inside else None

    def pull_back(self, point: Tensor, gradient: Tensor) -> Tensor:
        """The part of a gradient at the retracted point that the domains leave any meaning."""
        gradient = in_float64(gradient)
        if "unit-norm" in self.names:
            flat = self._flattened(point)
            gradient = DOMAINS["unit-norm"].restrict(flat, gradient) * self._shrinkage(flat)
        return restrict(self._flat, self._anchor, gradient)

    def _flattened(self, point: Tensor) -> Tensor:
        wide = in_float64(point)
        flat = self._anchor + restrict(self._flat, self._anchor, wide - self._anchor)
        # Correcting mere rounding would swamp the smallest elements.
        rounding = torch.finfo(point.dtype).eps * wide.abs().sum(-1)
        return flat if ((flat - wide).abs().sum(-1) > rounding).any() else wide

    def _shrinkage(self, point: Tensor) -> Tensor:
        ratio: Tensor = self._anchor.norm(dim=-1, keepdim=True) / point.norm(dim=-1, keepdim=True)
        return ratio


def _clamped_spectrum(matrix: Tensor, direction: Tensor) -> Tensor:
    """In the basis in which the matrix is the identity."""
    factor, failures = torch.linalg.cholesky_ex(matrix)
    if failures.any():
        return direction
    half = torch.linalg.solve_triangular(factor, direction, upper=False)
    values, vectors = torch.linalg.eigh(torch.linalg.solve_triangular(factor, half.mH, upper=False))
    if not (values.abs() > _REACH).any():
        return direction
    basis: Tensor = factor @ vectors
    return (basis * values.clamp(-_REACH, _REACH).unsqueeze(-2)) @ basis.mH
