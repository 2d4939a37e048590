"""Computes as if nothing were rounded, as a straight-through backward pretends."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor


class Unrounding:
    def __init__(self, *, keeps_errors: bool = False) -> None:
        """With `keeps_errors`, each rounding adds what it added in the first run, and no more."""
        self._keeps_errors = keeps_errors
        self._errors: dict[int, Tensor] = {}

    def replace(
        self, number: int, value: Tensor, rounded: Callable[[Tensor], Tensor], *, in_place: bool
    ) -> Tensor:
        """The result of a run's `number`th rounding op."""
        result = value if in_place else value.clone()
        if self._keeps_errors:
            if number not in self._errors:
                self._errors[number] = rounded(value.clone()) - value
            result.add_(self._errors[number])
        return result
