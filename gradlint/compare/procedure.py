"""Decides which runs a comparison needs. Each is made only while a difference is unexplained."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradlint.compare.runs import Incomparable, Runner
from gradlint.output.text import position
from gradlint.runtime.compare import starts
from gradlint.runtime.compare.cause import Cause, Phase
from gradlint.runtime.compare.differences import Comparison, Stage, common_factor
from gradlint.runtime.compare.inputs import Input, Mismatch
from gradlint.runtime.compare.locating import Locator
from gradlint.runtime.compare.loop import cause_of_update
from gradlint.runtime.compare.matching import Link
from gradlint.runtime.compare.plan import Plan
from gradlint.runtime.compare.randomness import masks_differ, shifted_generators
from gradlint.runtime.compare.recording import Recording

_NEAR_THE_LIMIT = 30.0
"""Up to this many times the limit, the other program's own rounding may explain a difference."""
_MOST_STEPS_TO_FLIP, _MOST_PERTURBATION = 128, 0.03
_SUSPECT_RESOLUTION = 0.05
_STEPS_TO_FIND_A_SCALE = 10


@dataclass
class Outcome:
    comparison: Comparison | None = None
    cause: Cause | None = None
    obstacle: str | None = None
    """Why the differences, or their absence, say nothing of the programs."""
    alignments: list[str] = field(default_factory=list)
    """What was changed to make the programs comparable, as sentences."""


class Procedure:
    def __init__(
        self, reference: Runner, candidate: Runner, steps: int, say: Callable[[str], None]
    ) -> None:
        self._reference, self._candidate, self._say = reference, candidate, say
        self._steps, self._common = steps, Plan(steps)
        """The plan of the reference, which those of all other runs build on."""
        self._plan = self._common
        """The plan that made the candidate's present recording."""
        self._natural: Recording
        """A run of the candidate from its own initial weights."""
        self._outcome = Outcome()

    def run(self) -> Outcome:
        try:
            comparison = self._outcome.comparison = self._aligned()
            self._measure_noise(comparison)
            self._outcome.cause = self._cause(comparison)
        except Incomparable as obstacle:
            self._outcome.obstacle = str(obstacle)
        return self._outcome

    def _run(self, runner: Runner, plan: Plan, purpose: str = "") -> Recording:
        self._say(f"Running the {runner.role}{f' again, {purpose}' if purpose else ''}.")
        return runner.run(plan)

    def _run_both(self, purpose: str = "") -> Comparison:
        reference = self._run(self._reference, self._common, purpose)
        if reference.first.at_backward or not reference.steps:
            was_at_backward, self._common = bool(reference.steps), self._at_backward
            if not was_at_backward:
                reference = self._run(self._reference, self._common, "to each backward pass")
        self._plan = replace(self._common, guide=reference.path)
        candidate = self._natural = self._run(self._candidate, self._plan, purpose)
        if candidate.first.at_backward and not self._common.at_backward:
            self._common = self._at_backward
            return self._run_both("to each backward pass")
        if self._common.steps == self._steps and _always_overflowed(candidate):
            self._common = replace(self._common, steps=self._steps + _STEPS_TO_FIND_A_SCALE)
            return self._run_both("until the loss scale fits")
        for runner, run in ((self._reference, reference), (self._candidate, candidate)):
            if not run.steps:
                raise Incomparable(f"the {runner.role} made no step")
        return Comparison(reference, candidate)

    @property
    def _at_backward(self) -> Plan:
        return replace(self._common, at_backward=True)

    def _aligned(self) -> Comparison:
        comparison = self._from_same_weights(self._run_both())
        if comparison.significant and masks_differ(comparison.reference, comparison.candidate):
            redraws = [each.redraw for each in comparison.candidate.first.passes if each.redraw]
            if redraws:
                raise Incomparable(
                    f"the programs draw different dropout masks, and at {position(redraws[0])} the "
                    "candidate draws yet others in backward"
                )
            self._common = replace(self._common, without_dropout=True)
            self._outcome.alignments = ["Switched dropout off in both, as they draw other masks."]
            comparison = self._from_same_weights(self._run_both("without dropout"))
        return comparison

    def _from_same_weights(self, natural: Comparison) -> Comparison:
        """Equal initial values may be a coincidence of one seed, so the order is tried as well."""
        if not natural.significant:
            return natural
        logs = natural.candidate.logs
        by_value = {rank: log.links for rank, log in logs.items()}
        by_order = {rank: log.links_by_order for rank, log in logs.items()}
        attempts = [self._attempt(natural, by_value)]
        if attempts[0][0].significant and any(set(by_value[r]) != set(by_order[r]) for r in logs):
            attempts.append(self._attempt(natural, by_order))
        comparison, self._plan = min(attempts, key=lambda attempt: _typical_share(attempt[0]))
        if self._plan.starts:
            self._outcome.alignments.append(
                "The initial weights differ. Gave the candidate the reference's, "
                "so its initialisation was not compared."
            )
        if self._plan.generators:
            self._outcome.alignments.append("Gave the candidate the reference's random state.")
        return comparison

    def _attempt(
        self, natural: Comparison, links: dict[int, list[Link]]
    ) -> tuple[Comparison, Plan]:
        reference, candidate = natural.reference, natural.candidate
        generators = shifted_generators(reference, candidate)
        aligned = starts.aligned_starts(reference, candidate, links)
        plan = replace(self._plan, links=links, starts=aligned, generators=generators)
        if not (aligned or generators) and links[min(links)] is candidate.first.links:
            return natural, plan
        run = self._run(self._candidate, plan, "from the reference's weights")
        return Comparison(reference, run), plan

    def _measure_noise(self, comparison: Comparison) -> None:
        """First in the program that rounds more coarsely, which shows how its own ops round."""
        coarser, finer = comparison.reference, comparison.candidate
        if finer.precision[0] > coarser.precision[0]:
            coarser, finer = finer, coarser
        step = comparison.rounding
        if comparison.significant:
            comparison.add_noise(coarser, self._perturbed(comparison, coarser, step))
        if finer.precision[0] == step and _may_be_noise(comparison, _NEAR_THE_LIMIT):
            comparison.add_noise(finer, self._perturbed(comparison, finer, step))
        if _may_be_noise(comparison, math.inf):
            # One rounding step seldom flips a ReLU, but it may have in the candidate. A larger one
            # does so reliably, and counts where it moves a gradient by more than its size explains.
            larger = max(step, min(_MOST_STEPS_TO_FLIP * step, _MOST_PERTURBATION))
            run = self._perturbed(comparison, coarser, larger)
            comparison.add_jumps(coarser, run, larger / step)

    def _perturbed(self, comparison: Comparison, base: Recording, share: float) -> Recording:
        runner, plan, natural = self._candidate, self._plan, self._natural
        links = {rank: log.links for rank, log in base.logs.items()}
        if base is comparison.reference:
            runner, plan, natural = self._reference, replace(self._common, guide=base.path), base
            links = {
                r: [Link(w.index, w.index) for w in log.weights] for r, log in base.logs.items()
            }
        initial = starts.repeated_starts(natural, base)
        plan = replace(plan, links=links, starts=initial, perturbation=share)
        run = self._run(runner, plan, "to measure its rounding noise")
        if _names(run) != _names(base):
            raise Incomparable(f"the {runner.role} does not repeat itself from one run to the next")
        return run

    def _cause(self, comparison: Comparison) -> Cause | None:
        if not (first := comparison.first):
            self._check_that_noise_is_rounding(comparison)
            return None
        if next(starts.unequal_starts(comparison.reference, comparison.candidate), None):
            raise Incomparable(f"the programs {Input.WEIGHTS.value}, which could not be aligned")
        if first[0].stage is Stage.UPDATE:
            return cause_of_update(comparison, max(first, key=lambda each: each.is_significant))
        eager = self._without_compilers(comparison)
        if not eager.first or eager.first[0].stage is Stage.UPDATE:
            return self._blame_compiler(comparison)
        locator = Locator(eager, eager.first)
        if not locator.has_seen_forward:
            raise Incomparable("the gradients differ, but the data could not be followed to them")
        if mismatch := locator.mismatch():
            raise Incomparable(_describe(mismatch, eager.first[0].step))
        if locator.doubts_layout():
            raise Incomparable(
                "the parts of a fused weight could not be matched with the separate ones"
            )
        return locator.cause()

    def _check_that_noise_is_rounding(self, comparison: Comparison) -> None:
        """A program that shuffles its data without a seed differs from itself too."""
        coarse = [each for each in comparison.gradients if each.share > _SUSPECT_RESOLUTION]
        if coarse and not (
            comparison.reference.first.compiled or comparison.candidate.first.compiled
        ):
            step = [each for each in comparison.gradients if each.step == coarse[0].step]
            if mismatch := Locator(comparison, step).mismatch():
                raise Incomparable(_describe(mismatch, coarse[0].step))

    def _without_compilers(self, comparison: Comparison) -> Comparison:
        """The same comparison, with the ops inside compiled code in view."""
        reference, candidate, purpose = comparison.reference, comparison.candidate, "uncompiled"
        if not (reference.first.compiled or candidate.first.compiled):
            return comparison
        if reference.first.compiled:
            reference = self._run(self._reference, replace(self._common, is_eager=True), purpose)
        if candidate.first.compiled:
            candidate = self._run(self._candidate, replace(self._plan, is_eager=True), purpose)
        eager = Comparison(reference, candidate)
        eager.take_noise_of(comparison)
        return eager

    @staticmethod
    def _blame_compiler(comparison: Comparison) -> Cause:
        runs = (comparison.reference, comparison.candidate)
        if any(run.first.compiled_draws for run in runs):
            raise Incomparable(f"the programs {Input.RANDOM.value} in compiled code")
        detail = "the two agree when neither is compiled"
        theirs, own = (run.first.compiled for run in runs)
        return Cause(
            Phase.BACKWARD, own or runs[1].first.passes[0].line, detail, reference_line=theirs
        )


def _always_overflowed(run: Recording) -> bool:
    steps = [step for each in run.first.steps.values() for step in each]
    return bool(steps) and all(step.overflowed for step in steps)


def _names(run: Recording) -> list[list[str]]:
    return [[weight.name for weight in log.weights] for log in run.logs.values()]


def _typical_share(comparison: Comparison) -> float:
    return statistics.fmean([each.share for each in comparison.gradients] or [1.0])


def _may_be_noise(comparison: Comparison, times_the_limit: float) -> bool:
    first = comparison.first
    if not first or first[0].stage is Stage.UPDATE or common_factor(first):
        return False
    # Of N activations, one flips with a chance near N rounding steps, and moves a gradient by about
    # 1 / sqrt(N). So a flip that is larger than this has a chance of less than 1e-4.
    largest_flip = min(0.5, 100 * math.sqrt(comparison.rounding))
    return all(
        each.is_finite
        and each.share < largest_flip
        and each.distance < times_the_limit * each.limit
        for each in first
        if each.is_significant
    )


def _describe(mismatch: Mismatch, step: int) -> str:
    who = "candidate" if mismatch.is_in_candidate else "reference"
    where = f", first at {position(mismatch.line)} in the {who}" if mismatch.line else ""
    return f"in step {step} the programs {mismatch.input.value}{where}"
