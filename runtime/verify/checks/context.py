"""What every check is given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gradlint.config.intent import Intent
from gradlint.core.registry import modules_in
from gradlint.results.status import Status
from gradlint.runtime.evidence import Evidence, Verdict
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.transform_rules import Use
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.verify.checks.probing import Probe


@dataclass
class CheckContext:
    replay: Replay
    outputs_match: bool
    """Whether the replay's outputs are those of the real call."""
    flow: ObservedGradients | None
    intent: Intent
    previous_verdict: Verdict | None
    """The verdict on an earlier call with the same line, shapes and options."""
    wants_second_order: bool
    verify: Callable[[Call], Verdict]
    """Verifies another call by itself."""
    evidence: list[Evidence] = field(default_factory=list)
    use: Use | None = None
    """How the program called it under a transform, of which this call is one plain sample."""

    @property
    def call(self) -> Call:
        return self.replay.call

    @property
    def status(self) -> Status:
        """What the checks so far have made of the gradient, hazards aside. Later checks move the
        inputs freely, so to them a gradient that holds only in a learnt domain is a surrogate."""
        status = Verdict([e for e in self.evidence if e.is_decisive or not e.fails]).status
        is_restricted = any(each.learnt_domain for each in self.evidence)
        return Status.SURROGATE if is_restricted and status is Status.VERIFIED else status

    @functools.cached_property
    def probe(self) -> Probe:
        return Probe(self.replay)

    @property
    def is_first_custom_call(self) -> bool:
        return self.call.callee.is_custom and self.previous_verdict is None

    @property
    def is_first_third_party_call(self) -> bool:
        return self.is_first_custom_call and not self.call.callee.is_from_torch


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[CheckContext], Iterable[Evidence]]
    applies: Callable[[CheckContext], bool] = lambda context: True
    order: int = 1000
    """Checks run from the lowest number up. The default runs after all that give a number."""
    is_premise: bool = False
    """The later checks mean nothing unless this one holds."""
    is_aside: bool = False
    """Tests something other than backward, so the later checks still run if it fails."""
    finds_latent_faults: bool = False
    """Tests a case that the program did not run, such as a non-contiguous gradient.
    Skipped after an earlier failure, so that one cause is reported once."""


@functools.cache
def all_checks() -> list[Check]:
    """The `CHECK` of each file in this folder, in the order in which they run."""
    found = [module.CHECK for module in modules_in(str(__package__)) if hasattr(module, "CHECK")]
    return sorted(found, key=lambda check: check.order)
