"""Verifies a gradient within a domain that nobody declared, but that the real call shows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gradlint.results.evidence import Answer
from gradlint.runtime.evidence import Evidence
from gradlint.runtime.explain.factors import loss_ignores_freedom, unique_part_of
from gradlint.runtime.explain.manifolds import on_manifolds
from gradlint.runtime.explain.tangents import InTangentSpace
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.differentiable import Differentiable
from gradlint.runtime.numerics.formula import judge
from gradlint.runtime.numerics.judgement import Agreement
from gradlint.runtime.replay.replay import Replay, ReplayError


def held_in_domain(replay: Replay, index: int, kind: str) -> Evidence | None:
    """`kind` is the shape that explains the input's mismatch. None unless it explains all of it."""
    with contextlib.suppress(ReplayError):
        for domain, function in _restricted(replay, index, kind):
            judgement = judge(function, index, thorough=False)
            resolution = judgement.resolutions.get(index, 1.0)
            # The edges are not measured apart, so the whole must be resolved finely.
            if judgement.result is Agreement.AGREES and resolution <= tolerances.APPROXIMATE:
                return Evidence(Answer.HELD, index, resolution, learnt_domain=domain)
    return None


def _restricted(replay: Replay, index: int, kind: str) -> Iterator[tuple[str, Differentiable]]:
    if kind == "constrained":
        yield from on_manifolds(replay, index)
    elif kind == "tangent":
        yield "with gradients in a rotation's tangent space", InTangentSpace(replay)
    elif kind == "factor":
        unique = unique_part_of(replay, index)
        if unique and loss_ignores_freedom(replay, unique, index):
            yield "under a loss that ignores the factor's rotation or phase", unique
