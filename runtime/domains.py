"""The sets that an input can be declared to lie in. Matrices are the last two axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.core.domains import readings

_ROUNDS = 200
"""How often a value is projected onto each domain in turn; their intersection has no closed
form."""


@dataclass(frozen=True)
class Domain:
    name: str
    fits: Callable[[Tensor], bool]
    """Whether tensors of this shape and dtype can lie in it at all."""
    holds: Callable[[Tensor, float], bool]
    """For a tensor that fits, in double precision, and a relative tolerance."""
    nearby: Callable[[Tensor], Tensor]
    """A member that is like a tensor that fits. Well-conditioned members stay where they are."""
    restrict: Callable[[Tensor, Tensor], Tensor]
    """At a point of the domain, the orthogonal projection of a direction on to its tangents."""

    def contains(self, tensor: Tensor, tolerance: float | None = None) -> bool:
        """The default tolerance is what rounding in the tensor's dtype explains."""
        if not self.fits(tensor):
            return False
        tolerance = rounding_of(tensor.dtype) if tolerance is None else tolerance
        return tensor.numel() == 0 or self.holds(_wide(tensor), tolerance)


def rounding_of(dtype: torch.dtype) -> float:
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return min(torch.finfo(dtype).eps ** (2 / 3), 0.03) if is_inexact else 0.0


def resolve(
    names: Sequence[str], tensor: Tensor, tolerance: float | None = None
) -> list[Domain] | None:
    """The domains that declared names mean for this tensor; None if it lies outside them."""
    for reading in readings(names):
        if all(DOMAINS[name].contains(tensor, tolerance) for name in reading):
            return [DOMAINS[name] for name in reading]
    return None


def move_into(names: Sequence[str], tensor: Tensor) -> Tensor | None:
    """A new tensor with the same shape, dtype and device, in all the domains; None if none is."""
    for reading in readings(names):
        domains, moved = [DOMAINS[name] for name in reading], _wide(tensor)
        for _ in range(_ROUNDS if all(domain.fits(tensor) for domain in domains) else 0):
            for domain in domains if tensor.numel() else ():
                moved = domain.nearby(moved)
            result = torch.empty_like(tensor).copy_(moved)
            if all(domain.contains(result) for domain in domains):
                return result
    return None


def restrict(domains: Sequence[Domain], point: Tensor, direction: Tensor) -> Tensor:
    """The part of a direction that stays in all the domains, to first order."""
    for _ in range(_ROUNDS):
        before = direction
        for domain in domains:
            direction = domain.restrict(point, direction)
        if len(domains) < 2 or _is_near(direction, before, 4 * torch.finfo(point.dtype).eps):
            break
    return direction


def _wide(tensor: Tensor) -> Tensor:
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    return dense.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _is_near(a: Tensor, b: Tensor, tolerance: float) -> bool:
    return a.numel() == 0 or bool((a - b).abs().max() <= tolerance * b.abs().max())


def _is_square(tensor: Tensor) -> bool:
    return tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2]


def _symmetrised(matrix: Tensor) -> Tensor:
    return (matrix + matrix.mH) / 2


def _is_symmetric(matrix: Tensor, tolerance: float) -> bool:
    return _is_near(matrix.mH, matrix, tolerance)


def _is_definite(matrix: Tensor, tolerance: float) -> bool:
    return _is_symmetric(matrix, tolerance) and not torch.linalg.cholesky_ex(matrix).info.any()


def _definite(matrix: Tensor) -> Tensor:
    """Shifts the spectrum, which keeps eigenvalues apart and the other entries as they are."""
    matrix = _symmetrised(matrix.nan_to_num())
    spectrum = torch.linalg.eigvalsh(matrix)
    least, size = spectrum[..., :1], spectrum.abs().amax(-1, keepdim=True)
    size = torch.where(size > 0, size, 1.0)
    shift = torch.where(least > size / 100, 0.0, size / 2 - least)
    return matrix + torch.diag_embed(shift.expand_as(spectrum))


def _triangle(name: str, part: Callable[[Tensor], Tensor]) -> Domain:
    return Domain(
        name,
        lambda tensor: tensor.dim() >= 2,
        lambda matrix, tolerance: _is_near(part(matrix), matrix, tolerance),
        part,
        lambda _, direction: part(direction),
    )


def _lengths(rows: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return lengths


def _across(normal: Tensor, direction: Tensor) -> Tensor:
    normal = normal / _lengths(normal)
    return direction - normal * (normal.conj() * direction).sum(-1, keepdim=True).real


def _summing_to_one(rows: Tensor) -> Tensor:
    return rows.abs() / rows.abs().sum(-1, keepdim=True)


DOMAINS = {
    domain.name: domain
    for domain in (
        Domain("symmetric", _is_square, _is_symmetric, _symmetrised, lambda _, d: _symmetrised(d)),
        Domain(
            "positive-definite", _is_square, _is_definite, _definite, lambda _, d: _symmetrised(d)
        ),
        _triangle("lower-triangular", torch.tril),
        _triangle("upper-triangular", torch.triu),
        # Zeros count, as in probabilities that underflow, and stay where they are.
        Domain(
            "positive",
            lambda tensor: not tensor.is_complex(),
            lambda tensor, _: bool((tensor >= 0).all()),
            lambda tensor: torch.where(tensor < 0, -tensor, tensor),
            lambda point, direction: direction.masked_fill(point <= 0, 0),
        ),
        Domain(
            "unit-norm",
            lambda tensor: tensor.dim() >= 1,
            lambda rows, tolerance: bool(((_lengths(rows) - 1).abs() <= tolerance).all()),
            lambda rows: rows / _lengths(rows),
            _across,
        ),
        Domain(
            "sums-to-one",
            lambda tensor: tensor.dim() >= 1 and not tensor.is_complex(),
            lambda rows, tolerance: bool(((rows.sum(-1) - 1).abs() <= tolerance).all()),
            _summing_to_one,
            lambda _, direction: direction - direction.mean(-1, keepdim=True),
        ),
    )
}
