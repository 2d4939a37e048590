"""Is backward the derivative of forward, over all the ranks that the call communicates with?"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from dataclasses import dataclass, field

import torch

from gradlint.config.intent import Intent
from gradlint.runtime.evidence import Evidence, excused, failed, held, undecided
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import is_finite, magnitude
from gradlint.runtime.numerics.vectors import flatten
from gradlint.runtime.ranks import wording
from gradlint.runtime.ranks.conventions import (
    ConventionReading,
    RankConvention,
    RankCopies,
    Sides,
    worst_gap,
)
from gradlint.runtime.ranks.lockstep import Lockstep
from gradlint.runtime.ranks.measuring import Experiment, Measured
from gradlint.runtime.ranks.post import Abandoned
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.flow import incoming_of
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.precision import reproduces
from gradlint.runtime.replay.replay import Replay, Run
from gradlint.runtime.verify.checks.domain import domains_met
from gradlint.runtime.verify.checks.real_step import NOT_FINITE

_IRREPRODUCIBLE = (
    "called again on all its ranks, it gives another output; pass it the state that it depends on"
)
_STALE = (
    "called again on all its ranks, it gives another gradient; keep what backward reads on `ctx`"
)
_ONLY_REAL = "across ranks, it is right only for the incoming gradient of this step; check others"
_COARSE = "its differences across ranks are too coarse to decide; let it accept float64"
_NO_GRADIENT = "its incoming gradient is zero, so its convention is unknown; trace a later step"
_QUANTISES = "it quantises or selects, so it has no slope; declare `# gradlint: surrogate`"
_MESH = "its tensors are copies on only some of its ranks; give each axis a Function of its own"
_UNEQUAL_LEAF = "it treats an input as replicated that differs between ranks; pass them the same"
_ELSEWHERE = "it returns no gradient for a weight, which it may accumulate itself; return it"


@dataclass
class JointOutcome:
    evidence: list[Evidence]
    readings: list[tuple[int | None, ConventionReading]] = field(default_factory=list)


def verify_jointly(
    lockstep: Lockstep, call: Call, flow: ObservedGradients, intent: Intent
) -> JointOutcome:
    """Every rank of the team must call it, for its own part of the same call."""
    with contextlib.ExitStack() as stack:

        def prepare() -> None:
            stack.enter_context(leaving_no_trace(call))
            call.domains = domains_met(call, intent)

        lockstep.each(prepare)
        replay = _widest(lockstep, call, flow)
        if isinstance(replay, str):
            return JointOutcome([undecided(replay)])
        experiment = Experiment(lockstep, replay, flow)
        real = [*experiment.real.cotangents, *experiment.real.gradients.values()]
        if not lockstep.all(all(map(is_finite, real))):
            return JointOutcome([undecided(NOT_FINITE)])
        if not experiment.repeats_real_step(flow):
            return JointOutcome([undecided(_STALE)])
        judge = _Judge(lockstep, call, experiment, intent)
        evidence = [judge.of(name) for name in experiment.inputs]
        # Reducing in place is the custom, and is reported only where it has done harm.
        shared = flow.incoming.values() if lockstep.writes_incoming and flow.shares_incoming else ()
        if any(each.is_overwritten() for each in shared):
            evidence.append(failed(wording.OVERWRITTEN))
        return JointOutcome(evidence, judge.readings)


def _widest(lockstep: Lockstep, call: Call, flow: ObservedGradients) -> Replay | str:
    """The most precise replay that gives the real outputs on every rank, or why there is none."""
    problem = _IRREPRODUCIBLE
    for wide in (torch.float64, None):
        try:
            replay = lockstep.each(functools.partial(Replay, call, wide, lockstep.on_run))
            run = lockstep.forward(replay)
            if not lockstep.all(lockstep.each(functools.partial(_outputs_match, call, flow, run))):
                continue
            if wide is None or not _is_narrow_inside(lockstep, replay, run):
                # Backward may refuse a dtype that forward takes.
                lockstep.backward(replay, [torch.ones_like(output) for output in run.outputs])
                return replay
        except Abandoned as reason:
            problem = str(reason)
    return problem


def _outputs_match(call: Call, flow: ObservedGradients, run: Run) -> bool:
    """After a reduce or a gather, only the root has a defined result. The rest get no gradient."""
    return reproduces(call, run) or not any(map(magnitude, incoming_of(call, flow)))


def _is_narrow_inside(lockstep: Lockstep, replay: Replay, centre: Run) -> bool:
    directions = {index: replay.direction(index, seed=6) for index in replay.points}
    run = lockstep.forward(replay, replay.moved(directions, 2**-12))
    values = flatten(run.outputs).nan_to_num(0, 0, 0)
    fits = torch.equal(values.float().double(), values)
    return lockstep.all(fits) and lockstep.any(not torch.equal(values, flatten(centre.outputs)))


class _Judge:
    def __init__(self, lockstep: Lockstep, call: Call, experiment: Experiment, intent: Intent):
        self.readings: list[tuple[int | None, ConventionReading]] = []
        self._lockstep, self._call, self._experiment = lockstep, call, experiment
        self._scale = intent.scale or 1.0
        self._allowed = max(intent.rtol or 0.0, tolerances.APPROXIMATE)

    def of(self, name: str) -> Evidence:
        experiment, lockstep = self._experiment, self._lockstep
        index = experiment.indices.get(name)
        item = None if index is None else self._call.inputs[index]
        is_weight = lockstep.all(item is None or item.is_weight)
        # A rank that only receives may pass an empty leaf, for the sake of having a node.
        moves = is_weight or not (item is None or (item.is_leaf and not item.is_parameter))
        found = {}
        if is_replicated := experiment.inputs[name].is_equal:
            found = experiment.measure(name, together=True, moves=True)
        try:
            found |= experiment.measure(name, together=False, moves=moves)
        except Abandoned:
            if not is_replicated:
                raise
        if fitting := {c: m for c, m in found.items() if self._fits([*m.real, *m.random])}:
            return self._of_fitting(name, index, fitting, is_weight=is_weight)
        # The mean of the ranks' losses is as good a goal as their sum, for a weight's own gradient.
        mean = found.get(RankConvention(RankCopies.SEPARATE, False))
        if is_weight and mean and self._fits([*mean.real, *mean.random], 1 / experiment.size):
            return self._held(index, [mean])
        if any(self._fits(each.real) for each in found.values()):
            return undecided(_ONLY_REAL, index)
        return self._of_mismatch(name, index, found, is_weight=is_weight)

    def _fits(self, sides: list[Sides], factor: float = 1.0) -> bool:
        return worst_gap(sides, self._scale * factor) <= self._allowed

    def _held(self, index: int | None, fitting: list[Measured]) -> Evidence:
        doubts = [s.doubt / s.scale for each in fitting for s in each.random if s.scale]
        if doubts and min(doubts) > tolerances.DIRECT_RESOLUTION:
            has_rounded = self._lockstep.any(self._lockstep.has_rounded)
            return undecided(_QUANTISES if has_rounded else _COARSE, index)
        return held(index, self._allowed + min(doubts) if doubts else None)

    def _of_fitting(
        self,
        name: str,
        index: int | None,
        fitting: dict[RankConvention, Measured],
        *,
        is_weight: bool,
    ) -> Evidence:
        experiment = self._experiment
        evidence = self._held(index, list(fitting.values()))
        if all(each.is_zero for each in experiment.cotangents.values()):
            return undecided(_NO_GRADIENT, index)
        if evidence.resolution is None:
            return evidence
        is_copy = experiment.inputs[name].is_equal and not is_weight
        has_equal_gradients = experiment.gradients[name].is_equal
        has_copied_outputs = all(
            each.is_zero or (each.is_equal and experiment.outputs[position].is_equal)
            for position, each in experiment.cotangents.items()
        )
        counts_all = not any(each.counts_output_once for each in fitting)
        ways = {each.copies for each in fitting}
        splits_input = is_copy and has_equal_gradients and ways == {RankCopies.PARTS}
        reading = ConventionReading(
            name,
            has_whole_input=is_copy and ways == {RankCopies.WHOLE},
            has_whole_output=all(each.counts_output_once for each in fitting),
            splits_input=splits_input,
            averages_copies=splits_input and all(e.is_equal for e in experiment.outputs.values()),
            sums_output=has_copied_outputs
            and counts_all
            and not (is_weight or experiment.inputs[name].is_equal),
        )
        self.readings.append((index, reading))
        return evidence

    def _of_mismatch(
        self,
        name: str,
        index: int | None,
        found: dict[RankConvention, Measured],
        *,
        is_weight: bool,
    ) -> Evidence:
        experiment, lockstep = self._experiment, self._lockstep
        is_flat = not any(s.measured for each in found.values() for s in each.random)
        if lockstep.any(lockstep.has_rounded) or is_flat:
            return undecided(_QUANTISES, index)
        if experiment.alters_gradient(name):
            return excused("backward clips or compresses the gradient that it sends", index)
        claims = [] if index is None else [experiment.random.gradients[index]]
        if is_weight and not lockstep.any(any(map(magnitude, claims))):
            return undecided(_ELSEWHERE, index)
        if any(
            e.is_equal_in_part for e in (experiment.inputs[name], *experiment.cotangents.values())
        ):
            return undecided(_MESH, index)
        for each in found.values():
            widened = [dataclasses.replace(s, doubt=2 * s.doubt) for s in each.real]
            if worst_gap(widened, self._scale) <= max(self._allowed, tolerances.SOLVER):
                return undecided(_COARSE, index)
        cause = self._cause(name, found)
        if cause == "not replicated" and is_weight:
            return undecided(_UNEQUAL_LEAF, index)
        return failed(wording.wrong(cause, name, index, experiment.size))

    def _cause(self, name: str, found: dict[RankConvention, Measured]) -> str:
        experiment = self._experiment
        for cause, factor in (("too small", 1 / experiment.size), ("too large", experiment.size)):
            if any(self._fits([*m.real, *m.random], factor) for m in found.values()):
                return cause
        with contextlib.suppress(Abandoned):
            if experiment.gradients[name].is_equal and not experiment.inputs[name].is_equal:
                together = experiment.measure(name, together=True, moves=True)
                if any(self._fits([*m.real, *m.random]) for m in together.values()):
                    return "not replicated"
        has_parts = any(not (v.is_equal or v.is_zero) for v in experiment.cotangents.values())
        is_local = not self._lockstep.any(self._lockstep.backward_communicates)
        return "unsummed" if has_parts and is_local else "other"
