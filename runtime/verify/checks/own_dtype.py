"""Is the formula as right in the call's own half precision, where another kernel may run?"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from gradlint.results.evidence import FORMULA, Answer
from gradlint.results.status import Status
from gradlint.runtime.evidence import Evidence, held, undecided
from gradlint.runtime.internals.dtypes import is_narrow
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import distance, magnitude, sizes_of
from gradlint.runtime.numerics.regions import FEW_OUTPUTS, edges
from gradlint.runtime.numerics.vectors import random_vector
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.verify.checks import formula
from gradlint.runtime.verify.checks.context import Check, CheckContext


def _run(context: CheckContext) -> Sequence[Evidence]:
    wide, exact = context.replay, Replay(context.call, None, context.replay.on_run)
    gaps = {index: _worst_gap(wide, exact, index) for index in wide.points}
    if max(gaps.values()) <= tolerances.RESOLUTION / 2:
        return [held(index, 2 * gap) for index, gap in gaps.items()]
    evidence = formula.evidence_at(context, exact)
    doubt = "its formula is right in float64, but in its own dtype "
    return [
        undecided(doubt + each.reason, each.index, is_final=True)
        if each.answer is Answer.UNDECIDED
        else each
        for each in evidence
        if each.index is None or gaps[each.index] > tolerances.RESOLUTION / 2
    ]


def _worst_gap(wide: Replay, exact: Replay, index: int) -> float:
    """Between the two gradients, over the whole input and over each of its edges."""
    if not wide.points[index].numel():
        return 0.0
    centre = wide.centre()
    cotangent = random_vector(len(centre), centre.device, seed=21)
    cotangent *= exact.gain_for(cotangent)
    expected, found = (each.vjp(cotangent.clone()) for each in (wide, exact))
    first, second = (
        torch.zeros_like(wide.points[index]) if each is None else each.to_dense()
        for each in (expected[index], found[index])
    )
    typical = sizes_of(expected)[index] / math.sqrt(first.numel())
    gaps = [0.0]
    for elements in ((), *(edge.elements for edge in edges(wide, index))):
        # One element's gradient may cancel by chance, while its rounding does not.
        least = typical * (1 if first[elements].numel() < FEW_OUTPUTS else tolerances.FAINT)
        size = max(magnitude(first[elements]), least * math.sqrt(first[elements].numel()))
        gaps.append(distance(first[elements], second[elements]) / (size or 1.0))
    return max(gaps)


def _applies(context: CheckContext) -> bool:
    is_half = is_narrow(context.call.coarsest_dtype)
    is_widened = is_half and context.replay.wide is not None
    return is_widened and context.is_first_custom_call and context.status is Status.VERIFIED


CHECK = Check(FORMULA, _run, _applies, order=50)
