"""What finite differences need of a function: its point, its values, and its claimed gradient."""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from gradlint.runtime.numerics.vectors import Scale, in_float64, random_direction, random_vector

Points = Mapping[int, Tensor]
Gradients = dict[int, Tensor | None]
_Self = TypeVar("_Self", bound="Differentiable")


class Undefined(Exception):
    """The function has no value at the point that was asked for."""


class Differentiable(abc.ABC):
    points: dict[int, Tensor]
    """The value of each differentiable input."""
    precision: torch.dtype
    """The dtype whose rounding limits the function's values."""
    may_hide_rounding = False
    """Whether it may run a narrower kernel than its dtypes show."""
    needs_long_steps = False
    """The function's values are only as exact as a solver's tolerance, which drowns a short
    step."""
    real_cotangent: Tensor | None = None
    """The incoming gradient of the real step."""

    def __init__(self) -> None:
        self._claims: Gradients | None = None
        self._gain: float | None = None
        self.held_still: dict[int, Tensor] = {}
        """Elements left out of the comparison, because their gradient is not finite."""
        self._centre: Tensor | None = None

    @abc.abstractmethod
    def values(self, moved: Points) -> Tensor:
        """All the outputs as one real vector, with some inputs moved."""

    @abc.abstractmethod
    def vjp(self, cotangent: Tensor) -> Gradients:
        """What backward returns at the point, for an incoming gradient shaped like `values`."""

    @abc.abstractmethod
    def output_sizes(self) -> list[int]: ...

    def constrain(self, index: int, direction: Tensor) -> Tensor:
        """The nearest direction in which the input is free to move."""
        return direction

    def displacement(self, index: int, direction: Tensor) -> Tensor:
        """How far to move for `direction`, where backward rescales the derivative by design."""
        return direction

    def stray(self, index: int) -> Tensor | float:
        """How far the values move when rounding takes the input off its declared domain."""
        return 0.0

    def centre(self) -> Tensor:
        if self._centre is None:
            self._centre = self.values({})
        return self._centre

    def claim(self, index: int) -> Tensor:
        """The gradient for one random incoming gradient, as a yardstick."""
        if self._claims is None:
            centre = self.centre()
            self._claims = self.vjp(random_vector(len(centre), centre.device, seed=70))
        claim = self._claims[index]
        claim = torch.zeros_like(self.points[index]) if claim is None else claim
        return in_float64(claim).nan_to_num(0, 0, 0)

    def gain_for(self, cotangent: Tensor) -> float:
        """A power of two at which neither the cotangent nor its gradient leaves float16's range."""
        peak = float(cotangent.abs().max()) or 1.0
        if self.precision is torch.float16:
            if self._gain is None:
                claims = [
                    self.claim(index) for index, point in self.points.items() if point.numel()
                ]
                largest = max(float(claim.abs().max()) for claim in claims)
                self._gain = min(max(1 / largest, 2**-4), 2**10) if largest else 1.0
            peak /= self._gain
        return float(2.0 ** -round(math.log2(peak)))

    def direction(
        self, index: int, seed: int, floor: float | None = None, scale: Scale | None = None
    ) -> Tensor:
        direction = random_direction(self.points[index], 31 * seed + 2 * index + 1, floor, scale)
        if index in self.held_still:
            direction.masked_fill_(self.held_still[index], 0)
        return self.constrain(index, direction)

    def at(self: _Self, moved: Points) -> _Self:
        """The same function at another point."""
        other = copy.copy(self)
        other.points = {**self.points, **moved}
        other.forget()
        return other

    def forget(self) -> None:
        self.held_still, self._centre, self._claims = {}, None, None

    def moved(self, directions: Points, distance: float) -> dict[int, Tensor]:
        return {
            index: torch.add(self.points[index], direction, alpha=distance).to(
                self.points[index].dtype
            )
            for index, direction in directions.items()
        }
