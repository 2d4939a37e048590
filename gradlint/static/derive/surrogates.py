"""The shapes of mismatch that are deliberate."""

from __future__ import annotations

from gradlint.core import ops
from gradlint.static.derive.elementwise import COMPARISONS
from gradlint.static.derive.measure import Samples
from gradlint.static.derive.problem import Problem

_QUANTISERS = ops.STEPS | {"floor_divide", "heaviside"}
_CLAMPS = COMPARISONS | {
    *ops.CLAMPS,
    *ops.EXTREMES,
    *(
        "hardtanh",
        "relu",
        "relu6",
        "amax",
        "amin",
        "argmax",
        "argmin",
        "where",
        "masked_fill",
        "assign",
    ),
}


def surrogate_kind(problem: Problem, measured: Samples) -> str | None:
    """One of "identity", "step" and "clamp", if the mismatch has that shape."""
    # On scalars, a clamp between tensors also gives one of its inputs.
    selects = any(bound in problem.tensors for pair in problem.bounds for bound in pair)
    if measured.is_identity and not selects:
        return "identity"
    varying = [term for term in problem.forward if term.sources.intersection(problem.tensors)]
    learned = set(problem.tensors) - set(problem.data)
    if any(term.op in _QUANTISERS and term.sources & learned for term in varying):
        return "step"
    is_clamped = any(term.op in _CLAMPS for term in varying)
    if is_clamped and not any(measured.true):
        return "step"
    pairs = list(zip(measured.got, measured.true, strict=True))
    passes_where_flat = any(got and not true for got, true in pairs)
    sloped = [(got, true) for got, true in pairs if true]
    if not passes_where_flat or not sloped:
        return None
    if all(abs(got - true) <= 1e-3 * abs(true) + 1e-7 for got, true in sloped):
        return "clamp" if is_clamped or problem.data else None
    # A pass-through or smooth backward over a clamp: never cut off, and never uphill.
    is_smooth = not any(term.op in _CLAMPS for term in problem.backward - problem.forward)
    is_proportional = Samples([g for g, _ in sloped], [t for _, t in sloped]).factor is not None
    passes_through = not problem.gradient.depends_on("input")
    agrees = all(got * true > 0 for got, true in sloped)
    if is_clamped and is_smooth and (passes_through or (agrees and not is_proportional)):
        return "clamp"
    return None
