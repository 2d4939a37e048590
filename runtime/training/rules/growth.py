"""Backward reaches further back at every step, through state that is never detached."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass

from gradlint.runtime.codes import growing_graph
from gradlint.runtime.record.backward_observer import BackwardObserver, Link
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Pass
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_STEPS_COMPARED = 3


@dataclass
class _Reach:
    window: int
    nodes: int
    oldest: int
    newest: int


class Growth(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._reaches: dict[object, list[_Reach]] = collections.defaultdict(list)
        self._found: dict[object, LoopFault] = {}

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        reaches = self._reaches[source.loss]
        # Within one step, a graph may grow on purpose, as under a loss for each time step.
        is_same_step = self.history.optimisers and reaches and reaches[-1].window == source.window
        if is_same_step or not watch.flows or source.loss in self._found:
            return
        numbers = [call.number for call in watch.flows]
        reaches.append(_Reach(source.window, len(watch.executions), min(numbers), max(numbers)))
        del reaches[:-_STEPS_COMPARED]
        sizes = [each.nodes for each in reaches]
        is_growing = len(reaches) == _STEPS_COMPARED and sizes == sorted(set(sizes))
        if is_growing and len({each.oldest for each in reaches}) == 1:
            before = reaches[-2].newest
            carried = [
                link
                for link in watch.links()
                if link.user and reaches[0].newest < link.maker.number <= before < link.user.number
            ]
            if carried:
                self._found[source.loss] = self._fault(source, sizes, carried)

    def _fault(self, source: Pass, sizes: list[int], carried: list[Link]) -> LoopFault:
        link = max(carried, key=lambda each: each.maker.number)
        assert link.user is not None
        return LoopFault(
            growing_graph.RULE,
            f"this backward reaches back to the first step, through {', '.join(map(str, sizes))} "
            "nodes in three steps",
            source.line,
            source.number,
            [gradient.leaf() for gradient in source.leaves if gradient.is_parameter],
            [
                (link.user.site.line, "this uses a value from the step before"),
                (link.maker.site.line, "which is made here"),
            ],
            {"nodes": sizes},
            is_note=not self.history.optimisers,
        )

    def faults(self) -> Iterable[LoopFault]:
        return self._found.values()
