"""A backward as a function in its own right, so that the same checks apply to its derivative."""

from __future__ import annotations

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
        cotangents = unflatten(cotangent, gradients)
        used = [n for n, gradient in enumerate(gradients) if gradient.requires_grad]
        if not used:
            return dict.fromkeys(leaves)
        with run.guarded("backward"):
            returned = internals.vjp(
                [gradients[n] for n in used],
                [cotangents[n] for n in used],
                list(leaves.values()),
                retain_graph=False,
                create_graph=False,
            )
        return self._replay.pulled_back(dict(zip(leaves, returned, strict=True)), self.points)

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
