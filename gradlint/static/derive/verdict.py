"""Decides, input by input, whether backward returns the derivative.

The real shapes and ranges are unknown, so a gradient is wrong only if it is wrong under every
trial that fits the code. One trial under which it is right, or deliberate, settles the matter.
"""

from __future__ import annotations

import contextlib
import enum
from dataclasses import dataclass, replace
from typing import Any

from gradlint.config.intent import Intent
from gradlint.static.derive.factors import Factor, explain
from gradlint.static.derive.measure import Samples, measure
from gradlint.static.derive.memo import VERDICTS
from gradlint.static.derive.problem import Problem, pose, pose_jvp
from gradlint.static.derive.surrogates import surrogate_kind
from gradlint.static.derive.tensor import Misfit, OutOfReach
from gradlint.static.derive.trials import SamplePoint, trials
from gradlint.static.paths import FunctionPaths, Path
from gradlint.static.source.module import SyntaxSite
from gradlint.static.terms import Term

TOLERANCE = 1e-3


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
    """Of a surrogate: "step", "clamp", "identity" or "epsilon"."""
    factor: Factor | None = None
    """The returned gradient over the true one, where that is a known constant."""
    belongs_to: int | None = None
    """Of a misplaced gradient: the input whose derivative it is."""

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


def judge(function: FunctionPaths) -> list[Derivation]:
    if function.intent.surrogate:
        return []
    verdicts = []
    for slot in range(len(function.inputs)):
        paths = [path for path in function.finished_paths if path.gradient(slot)]
        on_paths = _judge_paths(function, paths, slot)
        known = [verdict for verdict in on_paths if verdict]
        failing = [verdict for verdict in known if verdict.fails]
        if len(failing) < len(paths) or not function.is_exhaustive:
            failing = [verdict for verdict in failing if verdict.problem.is_trusted]
        deliberate = [verdict for verdict in known if verdict.outcome is Conclusion.SURROGATE]
        right = known if all(v and v.outcome is Conclusion.RIGHT for v in on_paths) else []
        # A Function that is a surrogate on one path is not held to the derivative on another.
        verdicts += (deliberate or failing or right)[:1]
    right_slots = {each.problem.slot for each in verdicts if not each.fails}
    others = [slot for slot in range(len(function.inputs)) if slot not in right_slots]
    return [_placed(function, each, others) if each.fails else each for each in verdicts]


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
            problem = pose_jvp(model, path, right.problem.slot, trained)
            if problem is not None and problem.is_trusted:
                with contextlib.suppress(OutOfReach, RecursionError):
                    verdicts.append(_recall_or_solve(problem, function.intent))
        failures += [each for each in verdicts if each and each.fails][:1]
    return failures


def symmetry_that_explains(verdict: Derivation, intent: Intent) -> str | None:
    """The input that would make a failing gradient right, if it were always symmetric."""
    problem = verdict.problem
    for leaf in problem.tensors if problem.has_matrix_product and not problem.domains else ():
        with contextlib.suppress(OutOfReach, RecursionError):
            within = _recall_or_solve(replace(problem, domains={leaf: ("symmetric",)}), intent)
            if within and within.outcome is Conclusion.RIGHT:
                return problem.names[leaf]
    return None


def _placed(function: FunctionPaths, verdict: Derivation, others: list[int]) -> Derivation:
    """Tries a failing gradient in each of the other slots."""
    path, slot = verdict.problem.path, verdict.problem.slot
    assert path.gradients and path.gradients.slots
    for other in others:
        terms, values = list(path.gradients.terms), list(path.gradients.slots)
        if other >= len(terms) or terms[other] is terms[slot] or not terms[slot].depends_on("grad"):
            continue
        if path.inputs[other].born not in verdict.problem.tensors:
            continue
        terms[slot], terms[other] = terms[other], terms[slot]
        values[slot], values[other] = values[other], values[slot]
        swapped = replace(path, gradients=replace(path.gradients, terms=terms, slots=values))
        (there,) = _judge_paths(function, [swapped], other)
        if there and there.outcome is Conclusion.RIGHT:
            return replace(verdict, outcome=Conclusion.MISPLACED, belongs_to=other)
    return verdict


def _judge_paths(function: FunctionPaths, paths: list[Path], slot: int) -> list[Derivation | None]:
    verdicts: list[Derivation | None] = []
    solved: dict[object, Derivation | None] = {}
    for path in paths:
        problem, verdict = pose(function, path, slot), None
        if problem is not None:
            settings = (*problem.fixed.items(), *problem.conditions.items(), problem.is_trusted)
            key = (problem.gradient, *problem.outputs.values(), *settings)
            if key not in solved:
                solved[key] = None
                with contextlib.suppress(OutOfReach, RecursionError):
                    solved[key] = _recall_or_solve(problem, function.intent)
            verdict = solved[key]
        verdicts.append(verdict)
        if verdict and verdict.outcome is Conclusion.SURROGATE:
            break
    return verdicts


def _recall_or_solve(problem: Problem, intent: Intent) -> Derivation | None:
    def solve() -> dict[str, Any] | None:
        # Without the problem, which points into the source and would keep its whole tree alive.
        if (verdict := _solve(problem, intent)) is None:
            return None
        return {key: value for key, value in vars(verdict).items() if key != "problem"}

    known = VERDICTS.recall(lambda: (problem.content, intent), solve)
    return None if known is None else Derivation(problem=problem, **known)


def _solve(problem: Problem, intent: Intent) -> Derivation | None:
    verdict = _run_trials(problem, intent)
    if not problem.epsilons or (verdict and not verdict.fails):
        return verdict
    nearly = _run_trials(problem.with_tiny_epsilons(), intent)
    if nearly and nearly.outcome is Conclusion.RIGHT:
        return replace(nearly, outcome=Conclusion.SURROGATE, kind="epsilon")
    return nearly


def _run_trials(problem: Problem, intent: Intent) -> Derivation | None:
    expected = 1.0 if intent.scale is None else intent.scale
    tolerance = intent.rtol or TOLERANCE
    failures: list[tuple[SamplePoint, Samples]] = []
    guards = problem.guards
    misfits, indices = set(), problem.indices
    for trial in trials(problem):
        if (trial.ranks, trial.options, trial.domains) in misfits:
            continue
        try:
            measured = measure(problem, trial)
            if guards and measure(problem, trial, guards).gap(expected) <= tolerance:
                return Derivation(Conclusion.SURROGATE, problem, measured, "epsilon")
        except Misfit:
            # Unless data is used to index, no other kind of it would fit these shapes either.
            if not any(index.sources.intersection(problem.data) for index in indices):
                misfits.add((trial.ranks, trial.options, trial.domains))
            continue
        # Flat everywhere that was sampled: these points say nothing.
        if not any(measured.true) and not any(measured.got):
            continue
        if measured.gap(expected) <= tolerance:
            return Derivation(Conclusion.RIGHT, problem, measured)
        kind = surrogate_kind(problem, measured)
        if kind and (intent.scale is None or measured.factor is None):
            return Derivation(
                Conclusion.SURROGATE, problem, measured, kind, _factor(problem, trial, measured)
            )
        failures.append((trial, measured))
        # No other shape can make a gradient right that ignores the incoming one.
        if any(measured.true) and not problem.gradient.depends_on("grad"):
            break
    return _failure(problem, failures, intent) if failures else None


def _factor(problem: Problem, trial: SamplePoint, measured: Samples) -> Factor | None:
    return None if measured.factor is None else explain(problem, trial, measured.factor)


def _failure(
    problem: Problem, failures: list[tuple[SamplePoint, Samples]], intent: Intent
) -> Derivation | None:
    # A flat forward may just be saturated here.
    if not all(any(measured.true) for _, measured in failures):
        return None
    if _may_be_precomputed(problem) or _may_name_a_unit_axis(problem):
        return None
    trial, measured = next((each for each in failures if each[1].factor is not None), failures[0])
    if measured.factor is None or not problem.gradient.depends_on("grad"):
        return Derivation(Conclusion.WRONG, problem, measured)
    factor = _factor(problem, trial, measured)
    names = {name for name, _ in factor.powers} if factor else set()
    if intent.scale is not None and (factor is None or names - {"N"}):
        return None
    if (factor is None or "N" in names) and _may_state_a_size(problem, trial, measured):
        return None
    # With one number to a row, many a wrong formula is a multiple of the right one.
    if trial is not failures[0][0] and all(shape[-1:] in ((), (1,)) for shape in trial.shapes()):
        return Derivation(Conclusion.WRONG, problem, failures[0][1])
    return Derivation(Conclusion.SCALED, problem, measured, factor=factor)


def _may_be_precomputed(problem: Problem) -> bool:
    """Whether the caller may derive what only backward reads from what forward reads."""
    own, options = problem.backward - problem.forward, set(problem.options)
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
