"""A backward as a function in its own right, so that the same checks apply to its derivative."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.numerics.differentiable import Differentiable, Gradients, Points
from gradlint.runtime.numerics.vectors import flatten, random_vector, real_size, unflatten
from gradlint.runtime.replay.replay import Replay, ReplayError, Run


class Backward(Differentiable):
    """Maps the call's inputs and incoming gradients to its gradients.

    The incoming gradient of output `n` has the index `-1 - n`.
    """

    def __init__(self, replay: Replay, *, with_incoming: bool) -> None:
        super().__init__()
        self._replay = replay
        self.precision = replay.precision
        outputs = replay.central_run().outputs
        vector = random_vector(sum(replay.output_sizes()), outputs[0].device, seed=40)
        self._incoming = {-1 - n: value for n, value in enumerate(unflatten(vector, outputs))}
        self.points = replay.points | (self._incoming if with_incoming else {})

    def _evaluate(self, moved: Points) -> tuple[Run, list[Tensor], dict[int, Tensor]]:
        points = {**self.points, **moved}
        run = self._replay.run({i: point.clone() for i, point in points.items() if i >= 0})
        incoming = {
            index: points.get(index, value).clone().requires_grad_(index in points)
            for index, value in self._incoming.items()
        }
        returned = run.vjp(list(incoming.values()), create_graph=True)
        gradients = [
            torch.zeros_like(self._replay.points[index]) if gradient is None else gradient
            for index, gradient in returned.items()
        ]
        return run, gradients, run.leaves | {i: v for i, v in incoming.items() if i in points}

    def values(self, moved: Points) -> Tensor:
        return flatten(self._evaluate(moved)[1])

    def vjp(self, cotangent: Tensor) -> Gradients:
        run, gradients, leaves = self._evaluate({})
        found = _vjp(run, gradients, unflatten(cotangent, gradients), leaves, create_graph=False)
        return self._replay.pulled_back(found, self.points)

    def output_sizes(self) -> list[int]:
        return [real_size(point) for point in self._replay.points.values()]

    def constrain(self, index: int, direction: Tensor) -> Tensor:
        return direction if index < 0 else self._replay.constrain(index, direction)

    def refuses_differentiation(self) -> bool:
        """Whether the backward is marked `once_differentiable`."""
        try:
            gradients = self._evaluate({})[1]
        except ReplayError:
            return False
        return any(g.grad_fn and g.grad_fn.name().endswith("Error") for g in gradients)


class HigherBackward(Backward):
    """The backward of a backward. Its own incoming gradients get the next negative indices."""

    def __init__(self, lower: Backward) -> None:
        Differentiable.__init__(self)
        self._lower, self._replay, self.precision = lower, lower._replay, lower.precision
        gradients, first = lower._evaluate({})[1], min(lower.points) - 1
        vector = random_vector(sum(lower.output_sizes()), gradients[0].device, seed=40 - first)
        self._incoming = {first - n: each for n, each in enumerate(unflatten(vector, gradients))}
        self.points = lower.points | self._incoming

    def _evaluate(self, moved: Points) -> tuple[Run, list[Tensor], dict[int, Tensor]]:
        run, gradients, leaves = self._lower._evaluate(
            {index: value for index, value in moved.items() if index not in self._incoming}
        )
        incoming = {i: moved.get(i, v).clone().requires_grad_() for i, v in self._incoming.items()}
        found = _vjp(run, gradients, list(incoming.values()), leaves, create_graph=True)
        filled = [
            torch.zeros_like(point) if (gradient := found[index]) is None else gradient
            for index, point in self._lower.points.items()
        ]
        return run, filled, leaves | incoming

    def output_sizes(self) -> list[int]:
        return [real_size(point) for point in self._lower.points.values()]


def _vjp(
    run: Run,
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    leaves: dict[int, Tensor],
    *,
    create_graph: bool,
) -> Gradients:
    if not (used := [n for n, output in enumerate(outputs) if output.requires_grad]):
        return dict.fromkeys(leaves)
    with run.guarded("backward"):
        returned = internals.vjp(
            [outputs[n] for n in used],
            [cotangents[n] for n in used],
            list(leaves.values()),
            retain_graph=create_graph,
            create_graph=create_graph,
        )
    return dict(zip(leaves, returned, strict=True))
