"""Keeps each layer's gradient size and update-to-weight ratio over the steps."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable

from torch import Tensor

from gradlint.results.graph import GraphSummary
from gradlint.runtime.loop.history import OptimiserState
from gradlint.runtime.loop.norms import Norms
from gradlint.runtime.record.memory import storage_of

_SAMPLE = 4096
"""The elements of each weight from which the ratio is taken."""


class Sizes:
    def __init__(self, graph: Callable[[], GraphSummary], name_of: Callable[[Tensor], str]) -> None:
        self._graph, self._name_of = graph, name_of
        self._before: dict[OptimiserState, list[tuple[Tensor, Tensor]]] = {}

    def before_step(self, state: OptimiserState) -> None:
        if self._graph().wants_sample(state.steps + 1):
            plain = [each for each in state.tensors if storage_of(each) is not None]
            self._before[state] = [(each, _sample(each).clone()) for each in plain if each.numel()]

    def measure(self, state: OptimiserState) -> Norms:
        """Once its step is over: what `after_step` is to be given."""
        rows = [(leaf.grad, _sample(leaf) - old, old) for leaf, old in self._before.get(state, ())]
        return Norms([tensor for row in rows for tensor in row])

    def after_step(self, state: OptimiserState, measured: Norms) -> None:
        before, norms = self._before.pop(state, ()), iter(measured.read())
        layers: dict[str, list[list[float]]] = collections.defaultdict(list)
        for leaf, _ in before:
            name = self._name_of(leaf)
            layers[name.rpartition(".")[0] or name].append([next(norms) or 0.0 for _ in range(3)])
        for layer, parts in layers.items():
            gradient, update, weight = (math.hypot(*column) for column in zip(*parts, strict=True))
            self._graph().add_sample(
                layer, state.steps, gradient, update / weight if weight else None
            )


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().reshape(-1)[:: -(-weight.numel() // _SAMPLE)]
