"""Measures each layer's gradient after backward, and its update after an optimiser's step.

Nothing here waits for the device: the numbers come with a read that is made anyway.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gradlint.results.graph import GraphSummary
from gradlint.runtime import internals
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.sites import SiteFinder
from gradlint.runtime.source.parameter_names import own_parameters
from gradlint.runtime.training.history import GradientHistory, OptimiserState
from gradlint.runtime.training.norms import Norms, read_with

_SAMPLE = 4096
"""The elements of each weight from which the size of its update is taken."""

_Values = list[float | None]
_Layers = tuple[str, ...]
"""The layers that hold one leaf. A tied weight has several."""


class Sizes:
    def __init__(
        self, graph: Callable[[], GraphSummary], sites: SiteFinder, history: GradientHistory
    ) -> None:
        self._graph, self._sites, self._history = graph, sites, history
        self.scaler: object = None
        self._layers: dict[int, _Layers] = {}
        """By the id of each leaf."""
        self._states: dict[int, tuple[int, int] | None] = {}
        """The identity and version of each leaf's `.grad` when the pass began, by the leaf's id."""
        self._before: dict[OptimiserState, list[tuple[Tensor, Tensor]]] = {}
        self._taken: list[tuple[Tensor, Norms]] = []
        """The gradients that an optimiser's step inside this backward pass may have cleared."""
        self._waiting: list[tuple[list[Norms], Callable[[_Values], None]]] = []

    @property
    def unread(self) -> list[Norms]:
        return [norms for each, _ in self._waiting for norms in each]

    def read(self, vectors: Sequence[Tensor] = ()) -> list[list[float]]:
        """Fetches `vectors`, and with them all that has been measured."""
        values = read_with(vectors, self.unread)
        waiting, self._waiting = self._waiting, []
        for parts, note in waiting:
            note([value for norms in parts for value in norms.read()])
        return values

    def before_pass(self) -> None:
        self._taken = []
        self._states = {id(leaf): _state_of(leaf) for leaf, _ in self._leaves(())}

    def after_pass(self, step: int, named: Iterable[tuple[Tensor, str]] = ()) -> None:
        """`named` are leaves that it has reached, with a name for those that are in no module."""
        leaves = list(self._leaves(named))
        self._layers = {id(leaf): layers for leaf, layers in leaves}
        filled = {layer for leaf, layers in leaves if leaf.grad is not None for layer in layers}
        for layer in itertools.chain(*self._layers.values()):
            if layer not in filled:
                self._graph().history_of(layer)
        # What this pass has left alone is another loss's gradient, or a cleared one.
        self.measure(step, [x for x, _ in leaves if _state_of(x) != self._states.get(id(x))])

    def _leaves(self, named: Iterable[tuple[Tensor, str]]) -> Iterable[tuple[Tensor, _Layers]]:
        known = ((leaf, self._layers.get(id(leaf), ())) for leaf in self._history.leaves())
        filled = ((leaf, (name,)) for leaf, name in named if leaf.is_leaf and leaf.grad is not None)
        found: dict[int, tuple[Tensor, _Layers]] = {}
        for leaf, layers in itertools.chain(_parameters(self._sites.models), known, filled):
            if layers:
                found.setdefault(id(leaf), (leaf, layers))
        return found.values()

    def measure(self, step: int, reached: Iterable[Tensor]) -> None:
        taken, self._taken = self._taken, []
        gone = {id(leaf) for leaf, _ in taken}
        fresh = [leaf for leaf in reached if id(leaf) not in gone and leaf.grad is not None]
        leaves = [*(leaf for leaf, _ in taken), *fresh]
        scale = internals.loss_scale(self.scaler)
        norms = Norms([*(leaf.grad for leaf in fresh), scale], is_wide=True)
        entries = [(self._layers.get(id(leaf), ()), leaf.numel()) for leaf in leaves]
        note = functools.partial(self._note_gradients, step, entries)
        self._waiting.append(([*(each for _, each in taken), norms], note))

    def _note_gradients(
        self, step: int, entries: Sequence[tuple[_Layers, int]], values: _Values
    ) -> None:
        scale = values.pop() or 1.0
        parts = collections.defaultdict(list)
        for (layers, elements), norm in zip(entries, values, strict=True):
            for layer in layers if norm is not None and elements else ():
                parts[layer].append((norm, elements, layers))
        for layer, rows in parts.items():
            norms, counts, holders = zip(*rows, strict=True)
            # `hypot` lets an Inf hide a NaN.
            total = math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
            history = self._graph().history_of(layer, is_ill=not 0 < total < math.inf)
            if history is not None:
                history.add(step, total / scale, sum(counts), is_scaled=scale > 1)
                history.tied_to = history.tied_to.union(*holders) - {layer}

    def before_step(self, state: OptimiserState) -> None:
        if internals.in_backward():
            held = [each for each in state.tensors if each.is_leaf and each.grad is not None]
            self._taken += [(leaf, Norms([leaf.grad], is_wide=True)) for leaf in held]
        else:
            plain = [each for each in state.tensors if storage_of(each) is not None]
            self._before[state] = [(each, _sample(each).clone()) for each in plain if each.numel()]

    def after_step(self, state: OptimiserState) -> None:
        if before := self._before.pop(state, None):
            pairs = [tensor for leaf, old in before for tensor in (_sample(leaf) - old, old)]
            holders = [self._layers.get(id(leaf), ()) for leaf, _ in before]
            note = functools.partial(self._note_updates, holders)
            self._waiting.append(([Norms(pairs, is_wide=True)], note))

    def _note_updates(self, holders: Sequence[_Layers], values: _Values) -> None:
        parts = collections.defaultdict(list)
        for layers, update, weight in zip(holders, values[::2], values[1::2], strict=True):
            for layer in layers:
                parts[layer].append((update or 0.0, weight or 0.0))
        histories = self._graph().sizes
        for layer, pairs in parts.items():
            update, weight = (math.hypot(*column) for column in zip(*pairs, strict=True))
            if weight and layer in histories:
                histories[layer].note_update(update / weight)


def _parameters(models: Sequence[torch.nn.Module]) -> Iterator[tuple[Tensor, _Layers]]:
    """The trainable parameters, each with the paths of the modules that hold it."""
    namesakes: collections.Counter[str] = collections.Counter()
    for model in models:
        root = type(model).__name__
        namesakes[root] += 1
        root += f" ({namesakes[root]})" * (namesakes[root] > 1)
        holders: dict[Tensor, list[str]] = collections.defaultdict(list)
        for path, module in model.named_modules(prefix=root):
            for parameter in own_parameters(module).values():
                if parameter.requires_grad and parameter.is_leaf:
                    holders[parameter].append(path)
        yield from ((parameter, tuple(paths)) for parameter, paths in holders.items())


def _state_of(leaf: Tensor) -> tuple[int, int] | None:
    gradient = leaf.grad
    return None if gradient is None else (id(gradient), internals.version_of(gradient))


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().reshape(-1)[:: -(-weight.numel() // _SAMPLE)]
