"""A straight-through estimator whose slope has the opposite sign to its forward."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable

import torch

from gradlint.runtime.codes import reversed_pass_through
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.provenance import Cut, bits
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Pass
from gradlint.runtime.training.pass_graph import PassGraph
from gradlint.runtime.training.pass_through import PassThrough, pass_throughs
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_LEAST_CORRELATION = 0.3
_LEAST_DEVIATIONS = 2.5
"""By which the correlation must exceed what unrelated values would show."""


class ReversedPassThrough(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._judged: set[Cut] = set()
        self._found: dict[Line | None, LoopFault] = {}

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        detours = list(self.loop.recorder.follower.detours)
        constants = [each for d in detours for each in d.entries if each.call in watch.flows]
        graph = None
        for detour in detours:
            entries = [e for e in detour.entries if e.trail.terms and e.call in watch.flows]
            if not entries or detour.cut in self._judged:
                continue
            self._judged.add(detour.cut)
            graph = graph or PassGraph(watch)
            with contextlib.suppress(ValuesLost):
                found = pass_throughs(detour, entries, graph, constants)
                # `x.detach() - x` is zero, so the first sum with other values tells.
                first = next((each for each in found if each.call.outputs[0].value().any()), None)
                if first is not None and first.slope < 0 and _rises(first):
                    self._found.setdefault(first.call.site.line, self._fault(first, source))

    def _fault(self, found: PassThrough, source: Pass) -> LoopFault:
        known = self.loop.provenances.parameters
        return LoopFault(
            reversed_pass_through.RULE,
            "the value of this pass-through rises with its input, but its slope is "
            f"{found.slope:g}, so {{names}} get a gradient of the wrong sign",
            found.call.site.line,
            source.number,
            [known.get(bit) for bit in bits(found.call.provenance.live)],
            evidence={"slope": found.slope},
        )

    def faults(self) -> Iterable[LoopFault]:
        return self._found.values()


def _rises(found: PassThrough) -> bool:
    """Whether the output is large where the input is."""
    given, made = found.value.value(), found.call.outputs[0].value()
    if given.shape != made.shape or given.is_complex() or given.numel() < 2:
        return False
    correlation = float(
        torch.corrcoef(torch.stack([given.flatten(), made.flatten()]).float())[0, 1]
    )
    return correlation > max(_LEAST_CORRELATION, _LEAST_DEVIATIONS / math.sqrt(given.numel()))
