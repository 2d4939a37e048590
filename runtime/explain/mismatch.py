"""Decides what each judgement means: held, undecided, declared, deliberate, or a fault."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from gradlint.config.intent import Intent
from gradlint.results.evidence import Answer
from gradlint.runtime.codes import incorrect_gradient, surrogate_gradient
from gradlint.runtime.evidence import Evidence, Fault, declared, excused, failed, held, undecided
from gradlint.runtime.explain import approximation, solvers, wording
from gradlint.runtime.explain.jumps import jump_in
from gradlint.runtime.explain.learnt_domains import held_in_domain
from gradlint.runtime.explain.manifolds import declaration_for
from gradlint.runtime.explain.surrogates import UNTOLD, kinds_of
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.comparison import rms
from gradlint.runtime.numerics.formula import judge_by_lines, look_closer
from gradlint.runtime.numerics.judgement import Agreement, Judgement
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.replay import Replay

APPROXIMATION = "an approximate gradient"


def interpret(
    replay: Replay, judgements: Sequence[Judgement], intent: Intent, *, is_repeat: bool = False
) -> list[Evidence]:
    """The evidence on each input's formula. `is_repeat`: it has failed in an earlier call."""
    evidence, excuse = [], replay.convention.excuse
    if replay.call.callee.is_custom and excuse is None:
        judgements = [_reconsidered(replay, judgement) for judgement in judgements]
    for judgement in judgements:
        for index in judgement.indices:
            if judgement.holds:
                evidence.append(held(index, judgement.resolutions.get(index)))
            elif excuse is not None:
                evidence.append(excused(excuse, index))
            elif judgement.doubt:
                evidence.append(undecided(judgement.doubt, index))
    if excuse is None and any(each.result is Agreement.DISAGREES for each in judgements):
        return _of_mismatches(replay, judgements, intent, is_repeat) + evidence
    if intent.scale is not None and all(each.answer is Answer.HELD for each in evidence):
        for each in evidence:
            is_fine_enough = (each.resolution or math.inf) < abs(intent.scale - 1) / 2
            if each.index is not None and is_fine_enough:
                return [failed(_broken_promise(replay.call, each.index, 1.0, intent.scale))]
    return evidence


def _reconsidered(replay: Replay, judgement: Judgement) -> Judgement:
    """To small steps, a kernel that rounds its operands is a step function. Long ones see past."""
    comparison, function, (index, *_) = judgement.comparison, judgement.function, judgement.indices
    if comparison is None or not judgement.is_rough or jump_in(replay, index) is not None:
        return judgement
    by_lines = judge_by_lines(function, index, thorough=True)
    is_smooth = comparison.measurement.compared >= tolerances.MOSTLY_COMPARED
    is_credible = is_smooth and comparison.size >= tolerances.MOSTLY_FLAT * rms(comparison.claimed)
    is_cleared = by_lines.resolutions.get(index, math.inf) < comparison.relative_gap
    return judgement if is_credible and not is_cleared else by_lines


def _of_mismatches(
    replay: Replay, judgements: Sequence[Judgement], intent: Intent, is_repeat: bool
) -> list[Evidence]:
    call, evidence = replay.call, []
    wrong = {each.indices[0]: each for each in judgements if each.result is Agreement.DISAGREES}
    if intent.scale is not None:
        return [_held_to_scale(call, judgement, intent.scale) for judgement in wrong.values()]
    for index, judgement in list(wrong.items()):
        found = _as_approximation(replay, judgement, intent)
        if isinstance(found, Evidence):
            evidence.append(found)
            del wrong[index]
        else:
            wrong[index] = found
    if wrong and call.callee.is_custom:
        right = [each for each in judgements if each.result is not Agreement.DISAGREES]
        for index, kind in kinds_of(replay, [*wrong.values(), *right]).items():
            judgement = wrong.pop(index)
            if kind == UNTOLD:
                evidence.append(undecided(kind, index))
            elif exact := held_in_domain(replay, index, kind):
                evidence.append(exact)
            else:
                note = wording.surrogate_note(call, kind, judgement)
                if kind == "constrained":
                    note = _naming_domains(note, replay, [index])
                evidence.append(excused(surrogate_gradient.KINDS[kind], index, note))
    if not wrong:
        return evidence
    fault = wording.wrong_gradient(replay, list(wrong.values()), is_repeat=is_repeat)
    if call.callee.is_custom and not call.callee.is_from_torch:
        fault = _naming_domains(fault, replay, list(wrong))
    # A note would make light of a Function that is at fault.
    evidence = [dataclasses.replace(each, fault=None) for each in evidence]
    return [Evidence(Answer.FAILED, index, fault=fault) for index in wrong] + evidence


def _as_approximation(replay: Replay, judgement: Judgement, intent: Intent) -> Evidence | Judgement:
    """The evidence, if the gap comes of approximating. Otherwise the mismatch that stands."""
    call, (index,) = replay.call, judgement.indices
    is_custom = call.callee.is_custom
    is_declared = approximation.gap_of(judgement) <= (intent.rtol or 0.0)
    is_negligible = approximation.is_negligible(call, judgement, intent)
    resolution = solvers.resolution_of_solver(replay, judgement) if is_custom else None
    if resolution and not is_negligible:
        return held(index, resolution)
    is_solver = is_custom and not is_negligible and solvers.is_solver_error(replay, judgement)
    if not (is_negligible or is_solver):
        return judgement
    # What is small for random incoming gradients may be all that there is of the real one.
    closer = look_closer(judgement) if is_custom and not intent.rtol else judgement
    if closer is not judgement:
        is_large = approximation.gap_of(closer) > tolerances.LOOSE_SOLVER
        if is_negligible or (is_large and not solvers.is_solver_error(replay, closer)):
            return closer
    if resolution:
        return held(index, resolution)
    if is_declared:
        return declared(APPROXIMATION, index)
    kind = "solver" if is_solver else "approximate"
    note = wording.surrogate_note(call, kind, judgement) if call.callee.is_third_party else None
    return excused(APPROXIMATION, index, note)


def _naming_domains(fault: Fault, replay: Replay, indices: Sequence[int]) -> Fault:
    """Advises the domains that explain the mismatches of all these inputs, if there are any."""
    declarations = []
    for index in indices:
        if (declaration := declaration_for(replay, index)) is None:
            return fault
        declarations.append(declaration)
    comment = ", ".join(declarations)
    cure = f"it is right within a domain; if that always holds, declare `# gradlint: {comment}`"
    evidence = {**fault.evidence, "explained_by": comment}
    return dataclasses.replace(fault, help=f"{cure} on the class", evidence=evidence)


def _held_to_scale(call: Call, judgement: Judgement, scale: float) -> Evidence:
    comparison, (index,) = judgement.comparison, judgement.indices
    assert comparison is not None
    slack = max(comparison.tolerance, tolerances.APPROXIMATE * comparison.size) * abs(scale)
    if comparison.gap_of(comparison.claimed, scale) > slack:
        return failed(_broken_promise(call, index, judgement.factor, scale))
    return declared("a declared scale, which holds", index)


def _broken_promise(call: Call, index: int, factor: float | None, declared: float) -> Fault:
    name = call.input_name(index)
    found = "no constant multiple of" if factor is None else f"{wording.number(factor)} times"
    return Fault(
        incorrect_gradient.RULE,
        f"backward returns {found} the true gradient of `{name}`, "
        f"but `scale={wording.number(declared)}` is declared",
        {"input": name, "pattern": "factor", "factor": factor, "declared": declared},
        help="correct the backward or the declaration",
        input_index=index,
    )
