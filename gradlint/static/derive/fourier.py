"""Fourier transforms and complex numbers, between a real input and a real output."""

from __future__ import annotations

import cmath
import functools
from collections.abc import Callable
from typing import Any

from gradlint.static.derive.axes import length_along, on_rows, stack, unbind
from gradlint.static.derive.shapes import transpose
from gradlint.static.derive.tensor import OutOfReach, Tensor, as_int, as_tensor, pointwise

_NORMS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}
"""The power of the length that a forward transform divides by. The inverse takes the rest."""


@functools.cache
def _roots(size: int, sign: int) -> list[complex]:
    return [cmath.exp(sign * 2j * cmath.pi * turn / size) for turn in range(size)]


def _transform(sign: int, size: int, norm: Any, row: list[Any]) -> list[Any]:
    roots, divisor = _roots(size, sign), size ** (_NORMS[norm] if sign < 0 else 1 - _NORMS[norm])
    return [
        sum(number * roots[k * at % size] for at, number in enumerate(row[:size])) / divisor
        for k in range(size)
    ]


def _fft(sign: int, x: Any, n: Any = None, dim: Any = -1, norm: Any = None) -> Tensor:
    size = length_along(x, dim) if n is None else as_int(n)
    if size > 32 or norm not in _NORMS:
        raise OutOfReach("this form of a Fourier transform")
    return on_rows(x, dim, functools.partial(_transform, sign, size, norm))


def _rfft(x: Any, n: Any = None, dim: Any = -1, norm: Any = None) -> Tensor:
    return on_rows(_fft(-1, x, n, dim, norm), dim, lambda row: row[: len(row) // 2 + 1])


def _irfft(x: Any, n: Any = None, dim: Any = -1, norm: Any = None) -> Any:
    size = 2 * length_along(x, dim) - 2 if n is None else as_int(n)

    def with_mirror_images(row: list[float]) -> list[float]:
        return [z * (2 if 0 < 2 * k < size else 1) for k, z in enumerate(row[: size // 2 + 1])]

    return _real(_fft(1, on_rows(x, dim, with_mirror_images), size, dim, norm))


def _fft2(sign: int, x: Any, *, norm: Any = None) -> Tensor:
    return _fft(sign, _fft(sign, x, norm=norm), None, -2, norm)


def _real(x: Any) -> Any:
    return pointwise(lambda number: number.real, [x])


def _imag(x: Any) -> Any:
    if complex not in map(type, as_tensor(x).data):
        raise OutOfReach("a complex input")
    return pointwise(lambda number: number.imag, [x])


def _conj(x: Any) -> Any:
    return pointwise(lambda number: number.conjugate(), [x])


def _complex(real: Any, imag: Any) -> Any:
    return pointwise(lambda a, b: a + 1j * b, (real, imag))


def _view_as_complex(x: Any) -> Any:
    real, imag = unbind(x, -1)
    return _complex(real, imag)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "fft.fft": functools.partial(_fft, -1),
    "fft.ifft": functools.partial(_fft, 1),
    "fft.fft2": functools.partial(_fft2, -1),
    "fft.ifft2": functools.partial(_fft2, 1),
    "fft.rfft": _rfft,
    "fft.irfft": _irfft,
    "real": _real,
    "imag": _imag,
    "conj": _conj,
    "mH": lambda x: _conj(transpose(x, -1, -2)),
    "complex": _complex,
    "view_as_real": lambda x: stack((_real(x), _imag(x)), -1),
    "view_as_complex": _view_as_complex,
}
