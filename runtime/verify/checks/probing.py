"""Compares a backward with itself under other circumstances, which serves surrogates too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from gradlint.runtime.codes import RuntimeRule
from gradlint.runtime.evidence import Fault
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import first_difference, sizes_of
from gradlint.runtime.numerics.differentiable import Gradients
from gradlint.runtime.numerics.vectors import random_vector, unflatten
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.replay.rounding import rounding_tolerance
from gradlint.runtime.sites import lines_of

MAX_IN_TURN = 8
"""How many inputs or outputs are singled out, one after another."""


class Probe:
    """One random incoming gradient, and what backward returns for it."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        outputs = replay.central_run().outputs
        vector = random_vector(sum(replay.output_sizes()), outputs[0].device, seed=20) / 16
        self.cotangents = unflatten(vector, outputs)
        self.baseline = self.vjp(self.fresh())
        """The gradient of each input, by its index; None where backward returns none."""
        self._sizes = sizes_of(self.baseline)
        self._tolerance = tolerances.BETWEEN_RUNS * rounding_tolerance(replay.call)

    def fresh(self) -> list[Tensor]:
        """A copy of the incoming gradient, since a backward may write to it."""
        return [cotangent.clone() for cotangent in self.cotangents]

    def vjp(self, cotangents: Sequence[Tensor | None]) -> Gradients:
        is_shared = not self._replay.call.callee.runs_foreign_code
        return self._replay.central_run().vjp(cotangents, retain_graph=is_shared)

    def difference(self, found: Gradients, expected: Gradients) -> tuple[int, float] | None:
        return first_difference(found, expected, self._sizes, self._tolerance)

    def attempt(
        self, rule: RuntimeRule, when: str, backward: Callable[[], Gradients], expected: Gradients
    ) -> Fault | None:
        """A fault if `backward` raises, or differs from `expected` by more than rounding.

        `when` describes the circumstances, for the message.
        """
        try:
            found = backward()
        except ReplayError as error:
            return raised(rule, when, error)
        if (difference := self.difference(found, expected)) is None:
            return None
        index, gap = difference
        name = self._replay.call.input_name(index)
        what = "no gradient" if found[index] is None else "a wrong gradient"
        evidence = {"input": name, "when": when, "relative_gap": gap if gap < math.inf else None}
        message = f"backward returns {what} for `{name}` when {when}"
        return Fault(rule, message, evidence, input_index=index, is_latent=True)


def raised(rule: RuntimeRule, when: str, error: ReplayError) -> Fault:
    lines = lines_of(error.__cause__ or error)
    return Fault(
        rule,
        f"backward raises when {when}: {error.summary}",
        {"when": when, "exception": error.summary},
        line=lines[0] if lines else None,
        is_latent=True,
    )
