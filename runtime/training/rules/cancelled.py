"""A gradient is only rounding noise: a broadcast sums up terms that cancel exactly."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Parameter

from gradlint.runtime.codes import cancelled_gradient
from gradlint.runtime.numerics.closeness import magnitude
from gradlint.runtime.record.backward_observer import BackwardObserver, ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.provenance import bits
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, Pass
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_SPREADING = frozenset("add radd iadd sub rsub isub expand expand_as repeat".split())
_SCALING = frozenset("mul rmul imul div truediv itruediv".split())
_NOISE = 3e-5
"""A gradient is noise below this share of what its terms would give if they did not cancel."""
_SUSPECT = 1e-4
"""Only a gradient below this share of the largest in the pass is examined."""
_LEAST_PASSES = 2


class Cancelled(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._tiny: collections.Counter[Gradient] = collections.Counter()
        """With the number of passes so far, in all of which each was tiny."""
        self._real: set[Gradient] = set()
        self._found: dict[Line | None, tuple[list[Gradient], float, bool]] = {}
        self._searched: set[object] = set()

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        gradients = [each for each in source.leaves if each.is_parameter]
        if self._real.issuperset(gradients) or (source.loss in self._searched and not self._found):
            return
        norms = {each: norm for each, norm in source.norms().items() if norm is not None}
        bound = _SUSPECT * max(norms.values(), default=0)
        self._real |= {each for each in gradients if not norms.get(each, bound) < bound}
        tiny = [each for each in gradients if each not in self._real]
        self._tiny.update(tiny)
        if tiny and source.loss not in self._searched:
            bit_of = self.loop.provenances.bit_of
            self._search(
                watch, {bit_of(p): g for g in tiny if isinstance(p := g.leaf(), Parameter)}
            )
        self._searched.add(source.loss)

    def _search(self, watch: BackwardObserver, tiny: dict[int, Gradient]) -> None:
        mask = sum(tiny)
        for call, flow in watch.flows.items():
            for index in (
                call.differentiable if call.callee.bare_name in _SPREADING | _SCALING else ()
            ):
                item = call.inputs[index]
                if not item.provenance.live or item.provenance.live & ~mask:
                    continue
                with contextlib.suppress(ValuesLost):
                    if (share := _surviving_share(call, flow, index)) < _NOISE:
                        gradients = [tiny[1 << bit] for bit in bits(item.provenance.live)]
                        is_bias = item.is_parameter and call.callee.bare_name in _SPREADING
                        self._found.setdefault(call.site.line, (gradients, share, is_bias))

    def faults(self) -> Iterator[LoopFault]:
        for line, (gradients, share, is_bias) in self._found.items():
            if self._real.isdisjoint(gradients) and self._tiny[gradients[0]] >= _LEAST_PASSES:
                yield LoopFault(
                    cancelled_gradient.RULE,
                    "the gradient of {names} is only rounding noise: what they contribute here "
                    f"cancels further on (the sum is {share:.0e} of its terms)",
                    line,
                    self.loop.results.steps,
                    [each.leaf() for each in gradients],
                    evidence={"share": share},
                    is_note=is_bias,
                )


def _surviving_share(call: Call, flow: ObservedGradients, index: int) -> float:
    """The size of a broadcast input's gradient, over that of the terms which it sums."""
    given = call.inputs[index].snapshot
    if 0 not in flow.incoming or not flow.outgoing.get(index):
        return 1.0
    terms: Tensor = flow.incoming[0].value()
    if given.like.numel() >= terms.numel() or terms.dtype not in (torch.float32, torch.float64):
        return 1.0
    sent = flow.outgoing[index][0].value()
    if call.callee.bare_name in _SCALING:
        # Both sides are taken for a relative change of the factor.
        terms, sent = terms * call.outputs[0].value(), sent * given.value()
        if not given.value().all():
            return 1.0
    return magnitude(sent) / size if (size := magnitude(terms)) else 1.0
