"""The shapes of mismatch that are deliberate."""

from __future__ import annotations

from gradlint.core import ops
from gradlint.static.derive.measure import Samples, ignores_last_component
from gradlint.static.derive.problem import Problem
from gradlint.static.derive.roles import FLAT_IN_PLACES
from gradlint.static.derive.trials import SamplePoint

_QUANTISERS = ops.STEPS | {"floor_divide", "heaviside", "int"}


def is_in_tangent_space(problem: Problem, trial: SamplePoint) -> bool:
    """Libraries of Lie groups store a gradient in a vector one longer than it is, so backward
    appends a zero to what it returns, or ignores the last entry of what it receives."""
    if problem.is_forward_mode:
        return False
    joined = [t for t in (problem.gradient, *problem.outputs.values()) if t.op in ("stack", "cat")]
    if problem.gradient in joined:
        *_, last = (problem.gradient.args[0], *problem.gradient.args[0].args)
        if last.op in ("zeros", "zeros_like", "new_zeros"):
            return True
    return next(iter(problem.outputs.values())) in joined and ignores_last_component(problem, trial)


def surrogate_kind(problem: Problem, measured: Samples) -> str | None:
    """One of "identity", "step" and "clamp", if the mismatch has that shape."""
    # On scalars, a clamp between tensors also gives one of its inputs.
    selects = any(bound in problem.tensors for pair in problem.bounds for bound in pair)
    if measured.is_identity and not selects:
        return "identity"
    varying = [term for term in problem.forward if term.sources.intersection(problem.tensors)]
    learned = set(problem.tensors) - set(problem.data)
    rounded = {
        leaf for term in varying if term.op in _QUANTISERS for leaf in term.sources
    } & learned
    # Another input's rounding explains nothing about a gradient, such as a bias's, that reads none.
    is_rounded = problem.wanted in rounded or (rounded and problem.gradient.depends_on("input"))
    # `sign(x) * sqrt(abs(x))` has a slope everywhere, and its sign explains no constant factor.
    is_scaled = measured.factor is not None and all(measured.true)
    if is_rounded and not (is_scaled and {term.op for term in varying} & _QUANTISERS == {"sign"}):
        return "step"
    is_clamped = any(term.op in FLAT_IN_PLACES for term in varying)
    if is_clamped and not measured.has_slope:
        return "step"
    pairs = list(zip(measured.got, measured.true, strict=True))
    passes_where_flat = any(got and not true for got, true in pairs)
    sloped = [(got, true) for got, true in pairs if true]
    if not passes_where_flat or not sloped:
        return None
    if all(abs(got - true) <= 1e-3 * abs(true) + 1e-7 for got, true in sloped):
        return "clamp" if is_clamped or problem.data else None
    # A pass-through or smooth backward over a clamp: never cut off, and never uphill.
    is_smooth = not any(term.op in FLAT_IN_PLACES for term in problem.backward - problem.forward)
    is_proportional = Samples([g for g, _ in sloped], [t for _, t in sloped]).factor is not None
    passes_through = not problem.gradient.depends_on("input")
    agrees = all(got * true > 0 for got, true in sloped)
    if is_clamped and is_smooth and (passes_through or (agrees and not is_proportional)):
        return "clamp"
    return None
