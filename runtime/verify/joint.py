"""Agrees with the other ranks on the calls to check together, and on their order."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from gradlint.config.intent import Intent
from gradlint.results.status import Status
from gradlint.results.undecided import PASSED_OVER
from gradlint.runtime import internals
from gradlint.runtime.evidence import Verdict, declared, failed, not_asked
from gradlint.runtime.ranks import wording
from gradlint.runtime.ranks.conventions import ConventionReading, contradicts
from gradlint.runtime.ranks.lockstep import Lockstep, ranks_reached
from gradlint.runtime.ranks.post import Abandoned
from gradlint.runtime.ranks.sharded import ranks_of_meshes, verify_gathered
from gradlint.runtime.ranks.team import Ranks, Team, TeamLost, team_of
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.skip_reasons import JOINT, SHARDED, TOO_LITTLE_MEMORY
from gradlint.runtime.verify.adjoint import verify_jointly
from gradlint.runtime.verify.selection import name_of
from gradlint.runtime.verify.verifier import Verifier

_OnRun = Callable[[], float]
_UNMATCHED = "it communicates, and its ranks did not call it equally often; call it on all of them"
_ELSEWHERE = "another rank could not join its check: {}"
_NOT_KEPT = "its gradients could not be kept for a check across ranks; use plain, unbatched ones"
_ALONE = "it communicates in a group of one rank, which shows nothing; trace it on two or more"
_CRASHED = "gradlint itself failed to check it; please report that"


class _Offer(NamedTuple):
    """What a rank tells the others of one call."""

    name: str
    skip_reason: str | None
    is_new: bool
    intent: Intent


@dataclass
class JointReview:
    seconds: float
    """The longest wait for another rank."""
    intents: Callable[[Callee], Intent]
    why_not: Callable[[Call, ObservedGradients], str | None]
    replaying: Callable[[Call, float], contextlib.AbstractContextManager[_OnRun]]
    _communicating: set[str] = field(default_factory=set)
    _verified: set[object] = field(default_factory=set)

    def verdicts(self, flows: Mapping[Call, ObservedGradients]) -> dict[Call, Verdict]:
        """On the calls that span ranks."""
        if not internals.is_distributed():
            return {}
        teams: dict[Ranks, list[Call]] = collections.defaultdict(list)
        for call in sorted(flows, key=lambda call: call.number):
            if flows[call].nodes and (ranks := self._ranks_of(call, flows[call])):
                teams[ranks].append(call)
                call.skip_reason = call.skip_reason or JOINT
        verdicts: dict[Call, Verdict] = {}
        # In one order on all ranks, so that no two teams wait for each other.
        for ranks, calls in sorted(teams.items()):
            team, reason = team_of(ranks, self.seconds), _CRASHED
            try:
                self._review(team, {call: flows[call] for call in calls}, verdicts)
            except TeamLost as error:
                reason = str(error)
            verdicts |= {c: Verdict.of(not_asked(reason)) for c in calls if c not in verdicts}
        return verdicts

    def _ranks_of(self, call: Call, flow: ObservedGradients) -> Ranks | None:
        if call.skip_reason == SHARDED:
            return ranks_of_meshes(call)
        callee = call.callee
        if not (call.skip_reason == JOINT or (call.skip_reason is None and callee.is_custom)):
            return None
        # A call that this rank will not check is announced all the same, to spare others the wait.
        is_wanted = self.why_not(call, flow) is None or name_of(callee) in self._communicating
        if not is_wanted or self.intents(callee).no_replay:
            return None
        ranks = None
        with self.replaying(call, 0.0) as on_run:
            ranks = ranks_reached(call, on_run)
        if ranks is not None and len(ranks) == 1:
            call.skip_reason, ranks = _ALONE, None
        self._communicating |= {name_of(callee)} if ranks else set()
        return ranks

    def _review(
        self, team: Team, flows: dict[Call, ObservedGradients], verdicts: dict[Call, Verdict]
    ) -> None:
        offers = [self._offer(call, flow) for call, flow in flows.items()]
        schedules = [_by_name(each) for each in team.gather(offers)]
        calls = collections.defaultdict(list)
        for call, offer in zip(flows, offers, strict=True):
            calls[offer.name].append(call)
        readings: list[tuple[Call, int | None, ConventionReading]] = []
        for name in sorted(calls):
            if any(len(each[name]) != len(calls[name]) for each in schedules):
                verdicts |= dict.fromkeys(calls[name], Verdict.of(not_asked(_UNMATCHED)))
                continue
            for call, *all_offers in zip(calls[name], *(s[name] for s in schedules), strict=True):
                own = all_offers[team.ranks.index(team.rank)]
                if (verdict := _without_replay(own, all_offers)) is None:
                    with self._in_step(team, call) as lockstep:
                        verdict = self._verify(lockstep, call, flows[call], all_offers[0], readings)
                if verdict is None:
                    return
                verdicts[call] = verdict
                if verdict.status is Status.VERIFIED:
                    self._verified.add(call.signature)
        for call, index, reading in readings:
            if contradicts(reading, [each for *_, each in readings]):
                rest = [each for each in verdicts[call].evidence if each.index != index]
                fault = wording.contradiction(reading, index, len(team.ranks))
                verdicts[call] = Verdict.of(failed(fault), *rest)

    def _offer(self, call: Call, flow: ObservedGradients) -> _Offer:
        skip_reason = self.why_not(call, flow) or (
            _NOT_KEPT if flow.is_lost or flow.is_mixed else None
        )
        is_new = call.signature not in self._verified
        return _Offer(name_of(call.callee), skip_reason, is_new, self.intents(call.callee))

    @contextlib.contextmanager
    def _in_step(self, team: Team, call: Call) -> Iterator[Lockstep]:
        """A rank that falls out of step hangs up, which the others learn at once."""
        with self.replaying(call, self.seconds) as on_run:
            team.on_exchange = on_run
            try:
                yield Lockstep(team, on_run)
            except (MemoryError, torch.OutOfMemoryError):
                team.hang_up()
                raise TeamLost(TOO_LITTLE_MEMORY) from None
            except BaseException:
                team.hang_up()
                raise
            finally:
                team.on_exchange = float

    def _verify(
        self,
        lockstep: Lockstep,
        call: Call,
        flow: ObservedGradients,
        offer: _Offer,
        readings: list[tuple[Call, int | None, ConventionReading]],
    ) -> Verdict:
        try:
            if call.skip_reason == SHARDED:
                verifier = Verifier(self.intents, lockstep.on_run)
                return verify_gathered(lockstep, call, flow, verifier.verify)
            outcome = verify_jointly(lockstep, call, flow, offer.intent)
        except (Abandoned, TeamLost) as reason:
            return Verdict.of(not_asked(str(reason)))
        readings += [(call, *each) for each in outcome.readings]
        return Verdict.of(*outcome.evidence)


def _by_name(offers: list[_Offer]) -> dict[str, list[_Offer]]:
    named = collections.defaultdict(list)
    for offer in offers:
        named[offer.name].append(offer)
    return named


def _without_replay(own: _Offer, offers: list[_Offer]) -> Verdict | None:
    if obstacles := [offer.skip_reason for offer in offers if offer.skip_reason]:
        return Verdict.of(not_asked(own.skip_reason or _ELSEWHERE.format(obstacles[0])))
    if any(offer.intent.surrogate for offer in offers):
        return Verdict.of(declared("a declared surrogate"))
    if not any(offer.is_new for offer in offers):
        return Verdict.of(not_asked(PASSED_OVER))
    return None
