"""What finite differences need of a function: its point, its values, and its claimed gradient."""

from __future__ import annotations

import abc
import copy
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from gradlint.runtime.numerics.vectors import random_direction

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

    def __init__(self) -> None:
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

    def centre(self) -> Tensor:
        if self._centre is None:
            self._centre = self.values({})
        return self._centre

    def direction(self, index: int, seed: int, floor: float | None = None) -> Tensor:
        direction = random_direction(self.points[index], 31 * seed + 2 * index + 1, floor)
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
        self.held_still, self._centre = {}, None

    def moved(self, directions: Points, distance: float) -> dict[int, Tensor]:
        return {
            index: torch.add(self.points[index], direction, alpha=distance).to(
                self.points[index].dtype
            )
            for index, direction in directions.items()
        }
