"""Checks a Function on an invented call, and asks whether a precondition explains a mismatch.

A mismatch fails unless backward is right on a well-known domain. Even then the Function is only
inconclusive, unless forward itself shows that it is meant for that domain.
"""

from __future__ import annotations

import dataclasses
import math
import time
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradlint.core.domains import OF_MATRICES, Declared, spelled
from gradlint.core.findings import Finding
from gradlint.results.status import Status
from gradlint.runtime.codes import (
    function_misuse,
    gradient_overwritten,
    input_overwritten,
    latent_fault,
    output_kept_alive,
    stale_state,
)
from gradlint.runtime.domains import resolve
from gradlint.runtime.examine.trial import Trial, TrialRunner
from gradlint.runtime.internals.trees import tensors_in
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.search.invent import screening
from gradlint.runtime.search.invent.attempt import Attempt, Runner, Stage
from gradlint.runtime.search.invent.call_spec import CallSpec
from gradlint.runtime.search.invent.contracts import contracts_of
from gradlint.runtime.search.invent.entry_points import EntryPoints
from gradlint.runtime.search.invent.restrictions import (
    Restriction,
    RestrictionKind,
    constants_of,
    restrictions_of,
    with_contents,
)

_OF_ANY_INPUT = frozenset(
    each.RULE.code
    for each in (
        function_misuse,
        gradient_overwritten,
        input_overwritten,
        output_kept_alive,
        stale_state,
    )
)
"""Faults of conduct, which other values would not excuse."""
_OF_VALUES = (RestrictionKind.MATRIX, RestrictionKind.RANGE, RestrictionKind.NORMALISED)
_SMALL_GAP, _SHARE_LEFT = 0.02, 0.2
"""A restriction that plainly leaves more than both, of the slope and of the gap, is not traced."""
_MOST_RETRIES = 3
"""Restrictions tried for a call that was only undecided."""
_OUT_OF_TIME = "time ran out before all restrictions were tried; raise `--timeout`"


@dataclass(frozen=True)
class Candidate:
    """An invented call, and what a quick trial of it showed."""

    spec: CallSpec
    trial: Trial
    changes: dict[str, Any] = field(default_factory=dict)
    """To the options of the trace."""
    restrictions: tuple[Restriction, ...] = ()
    doubt: str | None = None
    """Why its mismatch proves nothing."""
    unrestricted: Candidate | None = None
    """The call with a mismatch that only a guessed restriction has taken away."""

    @property
    def mismatches(self) -> list[Finding]:
        return [each for each in self.trial.failing if each.code not in _OF_ANY_INPUT]

    @property
    def lacks_gradient(self) -> bool:
        formula = (each for each in self.mismatches if each.code != latent_fault.RULE.code)
        return any(each.evidence.get("pattern") in ("none", "zero") for each in formula)

    @property
    def factor(self) -> float | None:
        """The ratio of the claimed gradient to the true one, if that is all that is wrong."""
        factors = {each.evidence.get("factor") for each in self.mismatches}
        return factors.pop() if len(factors) == 1 else None

    @property
    def is_suspect(self) -> bool:
        """A surrogate may also be a mismatch that only the inputs caused."""
        return bool(self.mismatches) or Status.SURROGATE in self.trial.statuses

    @property
    def is_settled(self) -> bool:
        return self.trial.is_decided and self.doubt is None

    @property
    def restriction(self) -> str:
        return ", and ".join(each.words for each in self.restrictions)

    @property
    def assumed(self) -> tuple[str, ...]:
        return tuple(each.domain for each in self.restrictions if each.domain)

    def declarations(self) -> list[str]:
        """The lines that would state its restrictions."""
        domains = [each for _, some in self.changes.get("assumed_domains", ()) for each in some]
        comment = (
            [f"# gradlint: {', '.join(spelled(*each) for each in domains)}"] if domains else []
        )
        return comment + [each.assertion for each in self.restrictions if each.assertion]


class PreconditionSearch:
    def __init__(self, trials: TrialRunner, entry_points: EntryPoints, runner: Runner) -> None:
        self._trials, self._entry_points, self._runner = trials, entry_points, runner

    def follow(self, attempt: Attempt) -> Candidate:
        candidate = self._quickly(attempt.spec)
        if candidate.is_settled and not candidate.is_suspect:
            return candidate
        if candidate.mismatches and attempt.has_neighbours:
            # Functions with a convention of their own are exact only together.
            together = self._quickly(attempt.spec, only=("custom",))
            if together.is_settled and not together.mismatches:
                return together
        candidate, attempt = self._with_triangles(candidate, attempt)
        candidate, attempt = self._with_constants(candidate, attempt)
        if candidate.restrictions and candidate.is_settled and not candidate.mismatches:
            return candidate
        return self._with_restrictions(candidate, attempt)

    def _with_triangles(self, candidate: Candidate, attempt: Attempt) -> tuple[Candidate, Attempt]:
        """Takes a matrix whose gradient is triangular for a triangular one."""
        shapes = screening.triangular_gradients(attempt.spec) if candidate.mismatches else {}
        for hole, contents in shapes.items():
            restriction = with_contents(attempt.spec, {hole: attempt.spec.arrays[hole]}, contents)
            if (other := self._runner.run(restriction.spec)).stage is Stage.ALIVE:
                candidate, attempt = self._restricted(restriction, other, candidate), other
        return candidate, attempt

    def _with_constants(self, candidate: Candidate, attempt: Attempt) -> tuple[Candidate, Attempt]:
        """Takes an input that gets no gradient for a constant, though a mismatch may remain."""
        constants = constants_of(attempt.spec, self._entry_points.kept_on_ctx)
        for restriction in constants if candidate.lacks_gradient else ():
            if (other := self._runner.run(restriction.spec)).stage is Stage.ALIVE:
                found = self._restricted(restriction, other, candidate)
                if found.is_settled and not found.lacks_gradient:
                    return found, other
        return candidate, attempt

    def _with_restrictions(self, candidate: Candidate, attempt: Attempt) -> Candidate:
        spec, entry_points = attempt.spec, self._entry_points
        tried, gap = {spec.program}, screening.plain_gap(spec, candidate.assumed)
        is_scaled = self._is_scaled(candidate)
        contracts = contracts_of(attempt, entry_points, self._runner, is_scaled=is_scaled)
        doubt = next(contracts, None) if candidate.mismatches else None
        coverage = screening.coverage_of(spec, self._trials.subject.module)
        is_surrogate = candidate.is_settled and not candidate.mismatches
        for restriction in restrictions_of(spec, takes_batches=entry_points.takes_batches):
            is_new = restriction.spec.program not in tried or restriction.domain is not None
            if not is_new or (is_surrogate and restriction.domain not in OF_MATRICES):
                continue
            if restriction.kind is RestrictionKind.MATRIX and not coverage.works_on_matrices:
                continue
            if is_scaled and restriction.kind in _OF_VALUES:
                continue
            tried.add(restriction.spec.program)
            other = self._runner.run(restriction.spec)
            if found := self._mended(restriction, other, candidate, gap):
                if not candidate.mismatches or self._is_domain(restriction, attempt, other):
                    return candidate if is_surrogate and found.unrestricted else found
                if not found.is_suspect:
                    break  # The cause is found, and a narrower set would only hide it too.
            if time.thread_time() > self._runner.deadline:
                doubt = doubt or _OUT_OF_TIME
                break
            if not candidate.is_suspect and len(tried) > _MOST_RETRIES:
                break
        return dataclasses.replace(candidate, doubt=doubt if candidate.mismatches else None)

    def _is_scaled(self, candidate: Candidate) -> bool:
        """Whether the gradient is off by one factor, and by the same one on other values."""
        if not (factor := candidate.factor):
            return False
        redrawn = dataclasses.replace(candidate.spec, seed=candidate.spec.seed + 1)
        if self._runner.run(redrawn).stage is not Stage.ALIVE:
            return False
        again = self._quickly(redrawn, **candidate.changes).factor
        return math.isclose(factor, again or 0.0, rel_tol=tolerances.SAME_SLOPE)

    def _mended(
        self, restriction: Restriction, attempt: Attempt, candidate: Candidate, gap: float
    ) -> Candidate | None:
        """None unless backward is right within the restriction."""
        if attempt.stage is not Stage.ALIVE:
            return None
        if restriction.may_be_screened:
            domains = (*candidate.assumed, *filter(None, [restriction.domain]))
            if screening.plain_gap(restriction.spec, domains) > max(_SMALL_GAP, _SHARE_LEFT * gap):
                return None
        found = self._restricted(restriction, attempt, candidate)
        # A mismatch that merely looks deliberate on other values is not explained.
        is_excuse = candidate.is_suspect and Status.SURROGATE in found.trial.statuses
        if found.mismatches or not found.is_settled or (is_excuse and restriction.may_be_screened):
            return None
        return found

    def _is_domain(self, restriction: Restriction, free: Attempt, restricted: Attempt) -> bool:
        """Not if forward was plainly written for inputs outside it."""
        module = self._trials.subject.module
        if restriction.kind is RestrictionKind.RANGE:
            return not screening.hides_a_branch(free.spec, restricted.spec, module)
        if restriction.kind is RestrictionKind.NORMALISED:
            # Forward may normalise its input first, or be a projection onto the restricted set.
            inputs = [[each] for each in tensors_in(restricted.arguments)]
            return not any(
                screening.are_alike(each, restricted.outputs) for each in (free.outputs, *inputs)
            )
        if restriction.kind is RestrictionKind.DISTINCT:
            shorter = self._runner.run(restriction.with_fewer_indices())
            is_for_permutations = shorter.stage is Stage.FINITE
            return is_for_permutations or screening.coverage_of(free.spec, module).writes_by_index
        return True

    def _restricted(
        self, restriction: Restriction, attempt: Attempt, candidate: Candidate
    ) -> Candidate:
        restrictions = (*candidate.restrictions, restriction)
        domains = [each.domain for each in restrictions if each.domain]
        met = tuple(each for domain in domains for each in _domains_met(attempt, domain))
        name = self._trials.subject.callee.name
        is_guess = candidate.is_suspect and not self._is_borne_out(restriction, candidate)
        return dataclasses.replace(
            self._quickly(restriction.spec, assumed_domains=((name, met),)),
            restrictions=restrictions,
            unrestricted=candidate.unrestricted or (candidate if is_guess else None),
        )

    def _quickly(self, spec: CallSpec, **changes: Any) -> Candidate:
        trial = self._trials.trial(spec.invocation(), **changes, varies_calls=False, repro=None)
        return Candidate(spec, trial, changes)

    def _is_borne_out(self, restriction: Restriction, candidate: Candidate) -> bool:
        """Whether the Function's own code shows that it expects the restriction."""
        changed = restriction.changed
        if restriction.domain in OF_MATRICES:
            return all(screening.ignores_a_triangle(candidate.spec, each) for each in changed)
        # A tensor would have been given to `save_for_backward`.
        is_number = restriction.kind is RestrictionKind.NUMBER_FOR_TENSOR
        is_attribute = all(each.name in self._entry_points.kept_on_ctx for each in changed)
        return is_number and is_attribute and candidate.lacks_gradient


def _domains_met(attempt: Attempt, domain: str) -> Declared:
    """A caller may pass a restricted tensor on under any name."""
    return tuple(
        (name, (domain,))
        for name, value in attempt.arguments.items()
        if isinstance(value, Tensor) and value.is_floating_point() and resolve([domain], value)
    )
