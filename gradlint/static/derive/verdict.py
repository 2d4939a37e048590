"""Decides, input by input, whether backward returns the derivative.

The real shapes and ranges are unknown, so a gradient is wrong only if it is wrong under every
trial that fits the code. One trial under which it is right, or deliberate, settles the matter.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gradlint.config.intent import Intent
from gradlint.static.derive.factors import Factor, explain
from gradlint.static.derive.measure import Samples, measure
from gradlint.static.derive.memo import VERDICTS
from gradlint.static.derive.problem import Problem, is_about_a_loop, pose, pose_jvp
from gradlint.static.derive.surrogates import is_in_tangent_space, surrogate_kind
from gradlint.static.derive.tensor import Misfit, OutOfReach
from gradlint.static.derive.trials import Misfits, SamplePoint, rounds, unrolled
from gradlint.static.paths import FunctionPaths, Path
from gradlint.static.source.module import SyntaxSite
from gradlint.static.terms import Term

TOLERANCE = 1e-3
EXACT = 1e-6
"""A rough measure settles a gradient as right only if it agrees this closely."""
FULLY_MEASURED = 3
"""After failures under this many assignments of shapes, a rough measure may show one more."""


class Conclusion(enum.Enum):
    RIGHT = enum.auto()
    SURROGATE = enum.auto()
    SCALED = enum.auto()
    WRONG = enum.auto()
    MISPLACED = enum.auto()


@dataclass
class Derivation:
    outcome: Conclusion
    problem: Problem
    measured: Samples
    kind: str | None = None
    """The kind of surrogate: "step", "clamp", "identity", "epsilon", "tangent" or "auxiliary"."""
    factor: Factor | None = None
    """The returned gradient over the true one, where that is a known constant."""
    belongs_to: int | None = None
    """For a misplaced gradient, the input whose derivative it is."""
    failed: tuple[SamplePoint, ...] = ()
    """The trials that fit the code, under each of which it is wrong."""

    @property
    def input_name(self) -> str:
        return self.problem.names[self.problem.wanted]

    @property
    def site(self) -> SyntaxSite:
        assert self.problem.path.gradients
        return self.problem.path.gradients.site_of(self.problem.slot)

    @property
    def is_scaled(self) -> bool:
        return self.outcome is Conclusion.SCALED

    @property
    def is_wrong(self) -> bool:
        return self.outcome is Conclusion.WRONG

    @property
    def fails(self) -> bool:
        return self.outcome in (Conclusion.SCALED, Conclusion.WRONG, Conclusion.MISPLACED)


class Judgement(NamedTuple):
    verdicts: list[Derivation]
    obstacles: dict[int, str]
    """For each other input that gets a gradient: what kept that from being derived."""


def judge(function: FunctionPaths) -> Judgement:
    verdicts: list[Derivation] = []
    obstacles: dict[int, str] = {}
    for slot in range(0 if function.intent.surrogate else len(function.inputs)):
        paths = [path for path in function.finished_paths if path.gradient(slot)]
        on_paths = _judge_paths(function, paths, slot)
        known = [each for each in on_paths if isinstance(each, Derivation)]
        failing = [verdict for verdict in known if verdict.fails]
        if len(failing) < len(paths) or not function.is_exhaustive:
            failing = [verdict for verdict in failing if verdict.problem.is_trusted]
        deliberate = [verdict for verdict in known if verdict.outcome is Conclusion.SURROGATE]
        right = [verdict for verdict in known if verdict.outcome is Conclusion.RIGHT]
        # A Function that is a surrogate on one path is not held to the derivative on another.
        if chosen := deliberate or failing or (right if len(right) == len(paths) else []):
            verdicts.append(chosen[0])
        elif paths:
            reasons = (each for each in on_paths if isinstance(each, str))
            obstacles[slot] = next(reasons, "a mismatch on a path that may never run")
    right_slots = {each.problem.slot for each in verdicts if not each.fails}
    others = [slot for slot in range(len(function.inputs)) if slot not in right_slots]
    placed = [_placed(function, each, others) if each.fails else each for each in verdicts]
    return Judgement(placed, obstacles)


def judge_jvp(
    function: FunctionPaths, model: FunctionPaths, of_backward: list[Derivation]
) -> list[Derivation]:
    """The failures alone. A right backward shows that the trials fit, and is no surrogate."""
    failures = []
    if function.has_star_inputs or function.intent.scale is not None:
        return []
    trained = [slot for slot in range(len(function.inputs)) if function.gets_gradient(slot)]
    for right in (each for each in of_backward if each.outcome is Conclusion.RIGHT):
        verdicts = []
        for path in model.finished_paths:
            with contextlib.suppress(OutOfReach):
                problem = pose_jvp(model, path, right.problem.slot, trained)
                if problem is not None and problem.is_trusted:
                    verdicts.append(_recall_or_solve(problem, function.intent))
        failures += [each for each in verdicts if isinstance(each, Derivation) and each.fails][:1]
    return failures


def domain_that_explains(verdict: Derivation, intent: Intent) -> tuple[str, str] | None:
    """An input, and the domain in which it would make a failing gradient right."""
    problem = verdict.problem
    if problem.has_factorisation:
        return None
    names = ["symmetric"] if problem.has_matrix_product or problem.is_matrix_function else []
    names += ["positive-definite", "triangular"] if problem.is_matrix_function else []
    for name, leaf in itertools.product(() if problem.domains else names, problem.tensors):
        within = _recall_or_solve(replace(problem, domains={leaf: (name,)}, unrolled={}), intent)
        if isinstance(within, Derivation) and within.outcome is Conclusion.RIGHT:
            return problem.names[leaf], name
    return None


def _placed(function: FunctionPaths, verdict: Derivation, others: list[int]) -> Derivation:
    """Tries a failing gradient in each of the other slots."""
    path, slot = verdict.problem.path, verdict.problem.slot
    assert path.gradients and path.gradients.slots
    for other in () if verdict.problem.rerun else others:
        terms, values = list(path.gradients.terms), list(path.gradients.slots)
        if other >= len(terms) or terms[other] is terms[slot] or not terms[slot].depends_on("grad"):
            continue
        if path.inputs[other].born not in verdict.problem.tensors:
            continue
        terms[slot], terms[other] = terms[other], terms[slot]
        values[slot], values[other] = values[other], values[slot]
        swapped = replace(path, gradients=replace(path.gradients, terms=terms, slots=values))
        (there,) = _judge_paths(function, [swapped], other)
        if isinstance(there, Derivation) and there.outcome is Conclusion.RIGHT:
            return replace(verdict, outcome=Conclusion.MISPLACED, belongs_to=other)
    return verdict


def _judge_paths(function: FunctionPaths, paths: list[Path], slot: int) -> list[Derivation | str]:
    """For each path its verdict, or what stands in the way of one."""
    results: list[Derivation | str] = []
    solved: dict[object, Derivation | str] = {}
    for path in paths:
        try:
            problem = pose(function, path, slot)
        except OutOfReach as obstacle:
            results.append(str(obstacle))
            continue
        key: tuple[object, ...] = (problem.gradient, *problem.outputs.values())
        if problem.rerun:
            decided = [each for each in path.decisions.items() if each[0].op != "needs_grad"]
            key = tuple(each for each in decided if not is_about_a_loop(each[0]))
        key += (*problem.fixed.items(), *problem.conditions.items(), problem.is_trusted)
        if key not in solved:
            solved[key] = _recall_or_solve(problem, function.intent)
        results.append(result := solved[key])
        if isinstance(result, Derivation) and result.outcome is Conclusion.SURROGATE:
            break
    return results


def _recall_or_solve(problem: Problem, intent: Intent) -> Derivation | str:
    def solve() -> dict[str, Any] | str:
        try:
            verdict = _solve(problem, intent)
        except OutOfReach as obstacle:
            return str(obstacle)
        except RecursionError:
            return "a formula that is too long"
        # Without the problem, which points into the source and would keep its whole tree alive.
        return {key: value for key, value in vars(verdict).items() if key != "problem"}

    # The terms of a path with loops do not spell out all that its verdict depends on.
    known = solve() if problem.rerun else VERDICTS.recall(lambda: (problem.content, intent), solve)
    return known if isinstance(known, str) else Derivation(problem=problem, **known)


def _solve(problem: Problem, intent: Intent) -> Derivation:
    """Tries the formulas as they are, and then under each assumption that is usually meant."""
    verdict = None
    try:
        verdict = _Search(problem, intent).run()
    except OutOfReach:
        if not problem.epsilons:
            raise
    if problem.epsilons and (verdict is None or verdict.fails):
        failed = verdict.failed if verdict else ()
        problem = problem.with_tiny_epsilons()
        verdict = replace(_Search(problem, intent).run(), failed=failed)
        if verdict.outcome is Conclusion.RIGHT:
            return replace(verdict, outcome=Conclusion.SURROGATE, kind="epsilon")
    assert verdict is not None
    if verdict.is_wrong and (held := problem.auxiliary_outputs):
        with contextlib.suppress(OutOfReach):
            if _Search(replace(problem, held=held), intent).run().outcome is Conclusion.RIGHT:
                return replace(verdict, outcome=Conclusion.SURROGATE, kind="auxiliary")
    return verdict


class _Search:
    """Looks for a trial under which the gradient is right or deliberate."""

    def __init__(self, problem: Problem, intent: Intent) -> None:
        self._problem, self._intent = problem, intent
        self._failures: list[tuple[SamplePoint, Samples]] = []
        self._rough_failures: list[SamplePoint] = []
        self._misfits = Misfits(problem)

    def run(self) -> Derivation:
        problem, intent = self._problem, self._intent
        for trials in rounds(problem):
            self._failures, self._rough_failures = [], []
            for trial in trials:
                if (measured := self._measure(trial)) is None:
                    continue
                # A forward that is the identity only for some shapes is no identity.
                measured.is_identity &= not self._failures
                if verdict := _acquittal(problem, trial, measured, intent):
                    return verdict
                self._failures.append((trial, measured))
                # No other shape can make a gradient right that ignores the incoming one.
                if measured.has_slope and not problem.gradient.depends_on("grad"):
                    return self._failure()
            # Shapes that fit only because autograd sums a gradient down may be an accident.
            if any(measured.has_own_shape for _, measured in self._failures):
                return self._failure()
        raise OutOfReach("shapes or values that no small example fits")

    def _failure(self) -> Derivation:
        verdict = _failure(self._problem, self._failures, self._intent)
        failed = (*(trial for trial, _ in self._failures), *self._rough_failures)
        return replace(verdict, failed=failed)

    def _measure(self, trial: SamplePoint) -> Samples | None:
        """None if the trial does not fit, says nothing, or only fails once more."""
        problem = self._problem
        if trial in self._misfits:
            return None
        try:
            rough = measure(problem, trial, is_rough=True)
            if rough.is_flat:
                return None
            gap = rough.gap(1.0 if self._intent.scale is None else self._intent.scale)
            if gap <= EXACT:
                return rough
            if gap > 10 * (self._intent.rtol or TOLERANCE) and self._adds_nothing(rough):
                self._rough_failures.append(trial)
                return None
            measured = measure(problem, trial)
        except Misfit as misfit:
            self._misfits.add(trial, misfit)
            return None
        return None if measured.is_flat else measured

    def _adds_nothing(self, rough: Samples) -> bool:
        alike = [t for t, each in self._failures if each.has_own_shape >= rough.has_own_shape]
        return len({trial.forms for trial in alike}) >= FULLY_MEASURED


def _acquittal(
    problem: Problem, trial: SamplePoint, measured: Samples, intent: Intent
) -> Derivation | None:
    """The verdict, if the gradient is right or deliberate under this trial."""
    expected, tolerance = 1.0 if intent.scale is None else intent.scale, intent.rtol or TOLERANCE
    formulas = unrolled(problem, trial)
    with contextlib.suppress(Misfit):
        if (guards := formulas.guards) and measure(problem, trial, guards).gap(
            expected
        ) <= tolerance:
            return Derivation(Conclusion.SURROGATE, problem, measured, "epsilon")
    if measured.gap(expected) <= tolerance:
        return Derivation(Conclusion.RIGHT, problem, measured)
    if formulas.path.iterates and measured.factor is None:
        raise OutOfReach("an iteration that may have to converge")
    kind = surrogate_kind(formulas, measured)
    if kind is None and measured.factor is None and is_in_tangent_space(formulas, trial):
        kind = "tangent"
    if kind and (intent.scale is None or measured.factor is None):
        factor = _factor(problem, trial, measured)
        return Derivation(Conclusion.SURROGATE, problem, measured, kind, factor)
    return None


def _factor(problem: Problem, trial: SamplePoint, measured: Samples) -> Factor | None:
    return None if measured.factor is None else explain(problem, trial, measured.factor)


def _failure(
    problem: Problem, failures: list[tuple[SamplePoint, Samples]], intent: Intent
) -> Derivation:
    """Raises OutOfReach if the mismatch may have an innocent cause that no trial can show."""
    trial, measured = next((each for each in failures if each[1].factor is not None), failures[0])
    formulas = unrolled(problem, trial)
    if not all(measured.has_slope for _, measured in failures):
        raise OutOfReach("a forward that is flat at the points tried")
    if _may_be_precomputed(formulas):
        raise OutOfReach("inputs that the caller may compute from each other")
    if _may_name_a_unit_axis(formulas):
        raise OutOfReach("an `einsum` that may broadcast")
    if measured.factor is None or not problem.gradient.depends_on("grad"):
        return Derivation(Conclusion.WRONG, problem, measured)
    factor = _factor(problem, trial, measured)
    names = {name for name, _ in factor.powers} if factor else set()
    if intent.scale is not None and (factor is None or names - {"N"}):
        raise OutOfReach("a declared scale that depends on an option")
    if (factor is None or "N" in names) and _may_state_a_size(formulas, trial, measured):
        raise OutOfReach("a number that may stand for a tensor's size")
    # With one number to a row, many a wrong formula is a multiple of the right one.
    if trial is not failures[0][0] and all(shape[-1:] in ((), (1,)) for shape in trial.shapes()):
        return Derivation(Conclusion.WRONG, problem, failures[0][1])
    return Derivation(Conclusion.SCALED, problem, measured, factor=factor)


def _may_be_precomputed(problem: Problem) -> bool:
    """Whether the caller may derive what only backward reads from what forward reads."""
    own, options = problem.backward - problem.forward, set(problem.options) - set(problem.epsilons)
    is_pair = own & options and (problem.forward - problem.backward) & options
    return bool(is_pair or own.intersection(problem.tensors))


def _may_name_a_unit_axis(problem: Problem) -> bool:
    """An `einsum` label that occurs only once may stand for an axis of size 1, which forward
    broadcasts. No trial has such a shape."""
    equations = [term.args[0].data for term in problem.backward if term.op == "einsum"]
    return any(
        label.isalpha() and equation.count(label) == 1
        for equation in equations
        if isinstance(equation, str) and "," in equation
        for label in equation
    )


def _may_state_a_size(problem: Problem, trial: SamplePoint, measured: Samples) -> bool:
    """Whether one side has an option or a large constant that may stand for a tensor's size."""
    measures_size = any(
        term.op in ("mean", "numel", "size", "shape", "len", "var", "std")
        for term in problem.forward | problem.backward
    )
    return measures_size and any(
        (term in problem.options and _changes_ratio(problem, trial, measured, term))
        or (type(term.data) in (int, float) and term.op == "const" and term.data > 4)
        for term in problem.forward ^ problem.backward
    )


def _changes_ratio(problem: Problem, trial: SamplePoint, measured: Samples, option: Term) -> bool:
    pairs = zip(problem.options, trial.options, strict=True)
    options = tuple(value + (each is option) for each, value in pairs)
    try:
        ratio = measure(problem, replace(trial, options=options)).factor
    except Misfit:
        return True
    return ratio is None or measured.gap(ratio) > TOLERANCE
