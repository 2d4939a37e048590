"""What a trace saw of the model, for the visual report. Plain values: it is pickled often."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from gradlint.core.extent import Place
from gradlint.results.sizes import SizeHistory

MAX_PLACES = 5000
MAX_EDGES = 4 * MAX_PLACES
MAX_LAYERS = 2000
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
    sizes: dict[str, SizeHistory] = field(default_factory=dict)
    """By layer. It is empty for one that has had no gradient."""

    @property
    def history(self) -> dict[str, list[tuple[int, float, float | None]]]:
        """By the layer's name in its model: the step, the gradient's norm, and update / weight."""
        return {
            layer.partition(".")[2] or layer: [
                (span.last, span.largest * each.elements**0.5, span.update) for span in each.spans
            ]
            for layer, each in reversed(self.sizes.items())
        }

    def history_of(self, layer: str, *, is_ill: bool = False) -> SizeHistory | None:
        """None if there is no room for it. Ill layers have room of their own."""
        if layer not in self.sizes and len(self.sizes) < MAX_LAYERS * (1 + is_ill):
            self.sizes[layer] = SizeHistory()
        return self.sizes.get(layer)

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


def combined(graphs: Iterable[GraphSummary]) -> GraphSummary:
    """Nodes add up over processes; a layer's history is that of the first where it is worst."""
    total = GraphSummary()
    for graph in graphs:
        places = list(graph.places)
        numbers = [total.number(place) for place in places]
        for (number, status), nodes in graph.verdicts.items():
            total.count(places[number], status, nodes)
        for sender, receiver in graph.edges:
            total.connect(numbers[sender], numbers[receiver])
        for layer, history in graph.sizes.items():
            known = total.sizes.get(layer, history)
            total.sizes[layer] = max(known, history, key=_gravity)
    return total


def _gravity(history: SizeHistory) -> tuple[bool, bool, bool]:
    end = history.end
    return history.first_bad is not None, end is not None and bool(end.mark), end is not None
