"""Does a reentrant checkpoint compute the same the second time? Its ops are checked singly."""

from __future__ import annotations

import torch

from gradlint.runtime.evidence import Evidence, failed, held, undecided
from gradlint.runtime.explain import stale
from gradlint.runtime.explain.wording import off_by
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.rounding import rounding_tolerance


def evidence_of(call: Call, flow: ObservedGradients | None) -> Evidence:
    if flow is None or not flow.recomputed:
        return undecided("its recomputation was not seen; pass `use_reentrant=False`")
    tolerance = tolerances.BETWEEN_RUNS * rounding_tolerance(call)
    for again in (each.value() for each in flow.recomputed):
        alike = [o.value() for o in call.outputs if o.like.shape == again.shape]
        alike = [o for o in alike if torch.equal(o.isfinite(), again.isfinite())]
        gap = min((distance(again, o) / (magnitude(o) or 1.0) for o in alike), default=1.0)
        if gap > tolerance:
            symptom = f"its output is {off_by(gap)}"
            return failed(stale.recomputation_fault(call, symptom, {"relative_gap": gap}))
    return held(resolution=tolerance)
