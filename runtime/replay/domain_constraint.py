"""Keeps the replays of an input inside its domains, wherever a measurement would move it.

What is measured is then forward after a retraction, and what is claimed follows by the chain rule.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.runtime.domains import DOMAINS, restrict
from gradlint.runtime.numerics.vectors import in_float64

SURFACES = ("symmetric", "lower-triangular", "upper-triangular", "sums-to-one", "unit-norm")
"""The domains that take directions away. The others only bound how far an input can go."""
_BOUNDED = ("positive", "positive-definite")
_SIMPLEX = frozenset({"positive", "sums-to-one"})
_REACH = 8
"""A direction is at most this many times as long as the way to the domain's boundary."""


class DomainConstraint:
    def __init__(self, names: Sequence[str], anchor: Tensor) -> None:
        """`anchor` is the real input, whose rounding errors every other point inherits."""
        self.names, self._anchor = tuple(names), in_float64(anchor)
        # Scaling the rows spares their smallest elements, but would undo a symmetry.
        is_symmetric = not {"symmetric", "positive-definite"}.isdisjoint(names)
        scalable = ("unit-norm",) if is_symmetric else ("unit-norm", "sums-to-one")
        self._scaled = next((name for name in scalable if name in names), None)
        self._flat = [DOMAINS[name] for name in names if name != self._scaled]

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
        if self._scaled is not None:
            moved = moved * self._size(self._anchor) / self._size(moved)
        moved = moved.to(point.dtype)
        is_inside = all(DOMAINS[n].contains(moved, 1.0) for n in self.names if n in _BOUNDED)
        return moved if is_inside else None

    def pull_back(self, point: Tensor, gradient: Tensor) -> Tensor:
        """The part of a gradient at the retracted point that the domains leave any meaning."""
        gradient = in_float64(gradient)
        if self._scaled is not None:
            flat = self._flattened(point)
            size = self._size(flat)
            normal = flat / size if self._scaled == "unit-norm" else 1.0
            terms = (flat.conj() * gradient).real.masked_fill(flat == 0, 0)
            outward = terms.sum(-1, keepdim=True) / size
            gradient = (gradient - outward * normal) * self._size(self._anchor) / size
        return restrict(self._flat, self._anchor, gradient)

    def _flattened(self, point: Tensor) -> Tensor:
        moved = restrict(self._flat, self._anchor, in_float64(point) - self._anchor)
        return self._anchor + moved.nan_to_num(0)

    def _size(self, rows: Tensor) -> Tensor:
        is_norm = self._scaled == "unit-norm"
        size: Tensor = rows.norm(dim=-1, keepdim=True) if is_norm else rows.sum(-1, keepdim=True)
        return size


def _clamped_spectrum(matrix: Tensor, direction: Tensor) -> Tensor:
    """In the basis in which the matrix is the identity."""
    factor, failures = torch.linalg.cholesky_ex(matrix)
    if failures.any():
        return direction
    half = torch.linalg.solve_triangular(factor, direction, upper=False)
    values, vectors = torch.linalg.eigh(torch.linalg.solve_triangular(factor, half.mH, upper=False))
    if not (values.abs() > _REACH).any():
        return direction
    basis = factor @ vectors
    clamped: Tensor = (basis * values.clamp(-_REACH, _REACH).unsqueeze(-2)) @ basis.mH
    return clamped
