"""What a trace saw of the model, for the visual report. Plain values: it is pickled often."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

Place = tuple[str, str, str, int]
"""Module path, op, file and line. All the calls from one place share an entry."""

MAX_PLACES = 5000
MAX_EDGES = 4 * MAX_PLACES
MAX_LAYERS = 2000
MAX_SAMPLES = 32
ELSEWHERE: Place = ("", "(other calls)", "", 0)
"""Takes the calls for which there is no room, so that the counts still add up."""


@dataclass
class GraphSummary:
    places: dict[Place, int] = field(default_factory=dict)
    """Numbered in the order in which backward first reached them."""
    verdicts: dict[tuple[int, str], int] = field(default_factory=dict)
    """Nodes, by place and status."""
    edges: set[tuple[int, int]] = field(default_factory=set)
    """From the place that sends a gradient to the one that receives it."""
    gradients: dict[str, tuple[float, int]] = field(default_factory=dict)
    """By layer, the gradient's norm and its elements, of which there are none if it is absent."""

    history: dict[str, list[tuple[int, float, float | None]]] = field(default_factory=dict)
    """By layer: the step, the gradient's norm, and the size of the update over the weight's."""
    stride: int = 1
    """The steps between two samples. It doubles whenever a history is full."""

    def wants_sample(self, step: int) -> bool:
        return (step - 1) % self.stride == 0

    def add_sample(self, layer: str, step: int, norm: float, ratio: float | None) -> None:
        if self.wants_sample(step) and (layer in self.history or len(self.history) < MAX_LAYERS):
            self.history.setdefault(layer, []).append((step, norm, ratio))
            if len(self.history[layer]) > MAX_SAMPLES:
                self.stride *= 2
                for samples in self.history.values():
                    samples[:] = [each for each in samples if self.wants_sample(each[0])][
                        -MAX_SAMPLES:
                    ]

    def number(self, place: Place, *, has_failed: bool = False) -> int:
        # Failures have room of their own, since they are what the reader looks for.
        if place not in self.places and len(self.places) >= MAX_PLACES * (1 + has_failed):
            place = ELSEWHERE
        return self.places.setdefault(place, len(self.places))

    def count(self, place: Place, status: str, nodes: int) -> None:
        if nodes:
            key = (self.number(place, has_failed=status == "failed"), status)
            self.verdicts[key] = self.verdicts.get(key, 0) + nodes
            if not self.verdicts[key]:
                del self.verdicts[key]

    def connect(self, sender: int, receiver: int) -> None:
        if sender != receiver and len(self.edges) < MAX_EDGES:
            self.edges.add((sender, receiver))

    def lacks_gradient(self, layer: str) -> bool:
        """Whether the layer has yet to show one, and there is room to note it."""
        if layer in self.gradients:
            return not self.gradients[layer][1]
        return len(self.gradients) < MAX_LAYERS


def combined(graphs: Iterable[GraphSummary]) -> GraphSummary:
    """Nodes add up over processes; a layer's gradient is that of the first to have one."""
    total = GraphSummary()
    for graph in graphs:
        places = list(graph.places)
        numbers = [total.number(place) for place in places]
        for (number, status), nodes in graph.verdicts.items():
            total.count(places[number], status, nodes)
        for sender, receiver in graph.edges:
            total.connect(numbers[sender], numbers[receiver])
        total.history = graph.history | total.history
        for layer, size in graph.gradients.items():
            if total.lacks_gradient(layer):
                total.gradients[layer] = size
    return total
