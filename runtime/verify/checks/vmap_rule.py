"""Does `vmap` give the values and the gradients that a loop over the samples gives?"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping

import torch

from gradlint.core.findings import Severity
from gradlint.results.evidence import VMAP
from gradlint.runtime.codes import incorrect_vmap
from gradlint.runtime.evidence import Evidence, failed, held, not_asked
from gradlint.runtime.explain.wording import off_by
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.closeness import first_difference, sizes_of
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.record.transform_rules import has_vmap_rule, written_vmap_rule
from gradlint.runtime.replay.loop import Loop
from gradlint.runtime.replay.replay import Replay, ReplayError
from gradlint.runtime.verify.checks.context import Check, CheckContext
from gradlint.runtime.verify.checks.probing import MAX_IN_TURN
from gradlint.runtime.verify.checks.rule_faults import allowance, fault_in, is_refusal

InDims = Mapping[int, int]


def _run(context: CheckContext) -> Iterator[Evidence]:
    replay, callee = context.replay, context.call.callee
    if callee.kind is Kind.FUNCTION and (
        callee.definition.setup_context is torch.autograd.Function.setup_context
    ):
        yield not_asked("torch refuses `vmap` for a Function without `setup_context`")
        return
    if any(each.snapshot.like.layout != torch.strided for each in context.call.inputs):
        yield not_asked("an input is sparse")
        return
    if _is_random(replay):
        yield not_asked("it draws random numbers, which a loop would draw differently")
        return
    tolerance = max(allowance(context), _rounding(replay))
    loops: dict[frozenset[int], Loop | None] = {}
    answers: list[Evidence] = []
    for in_dims in _cases(context):
        if (batched := frozenset(in_dims)) not in loops:
            loops[batched] = Loop.over(replay, batched)
        if (loop := loops[batched]) is not None:
            answers.append(_of_case(context, loop, in_dims, tolerance))
            if answers[-1].fails:
                break
    yield from answers or [not_asked("forward refuses values near the real ones")]


def _is_random(replay: Replay) -> bool:
    first = replay.run().outputs
    replay.random.advance()
    other = replay.at({})
    other.random = replay.random.now()
    second = dict(enumerate(other.run().outputs))
    expected = dict(enumerate(first))
    return first_difference({**second}, {**expected}, sizes_of({**expected}), 1e-6) is not None


def _rounding(replay: Replay) -> float:
    """A batched kernel may take another path, which ill-conditioned values would show."""
    if replay.precision is torch.float64:
        return 0.0
    eps = torch.finfo(replay.precision).eps
    return max(tolerances.LINE_GAP, 2 * tolerances.ROUNDING_ULPS * eps)


def _cases(context: CheckContext) -> Iterator[InDims]:
    """The program's own, then all the inputs along several axes, then each without the others."""
    call = context.call
    ranks = {
        index: point.dim()
        for index, point in context.replay.points.items()
        if call.inputs[index].is_argument
    }
    cases = [context.use.in_dims] if context.use else []
    cases += [dict.fromkeys(ranks, 0), ranks, {i: min(rank, 1) for i, rank in ranks.items()}]
    cases.append({i: rank * (n % 2) for n, (i, rank) in enumerate(ranks.items())})
    for index in list(ranks)[:MAX_IN_TURN]:
        cases += [{index: 0}, {index: ranks[index]}, {i: 0 for i in ranks if i != index}]
    yield from (case for n, case in enumerate(cases) if case and case not in cases[:n])


def _of_case(context: CheckContext, loop: Loop, in_dims: InDims, tolerance: float) -> Evidence:
    try:
        difference = _difference(context, loop, in_dims, tolerance)
    except ReplayError as error:
        return _of_error(context, in_dims, error)
    if difference is None:
        return held(resolution=tolerance)
    return _failure(context, in_dims, *difference)


def _difference(
    context: CheckContext, loop: Loop, in_dims: InDims, tolerance: float
) -> tuple[str, str] | None:
    """What differs from the loop, and how."""
    run = loop.batched(in_dims)
    shapes = [[list(each.shape[1:]) for each in side] for side in (run.results, loop.results)]
    if shapes[0] != shapes[1]:
        found, expected = (", ".join(map(str, side)) for side in shapes)
        return "shape", f"gives each sample the shape {found}, where a loop gives {expected}"
    for n, (result, looped) in enumerate(zip(run.results, loop.results, strict=True)):
        if gap := first_difference({0: result}, {0: looped}, sizes_of({0: looped}), tolerance):
            which = f"output {n}" if len(run.results) > 1 else "its output"
            return "value", f"gives other values than a loop: {which} is {_off(gap[1])}"
    if not loop.gradients:
        return None
    gradients = loop.gradients_of(run)
    if gap := first_difference(gradients, loop.gradients, sizes_of(loop.gradients), tolerance):
        name = context.call.input_name(gap[0])
        if gradients[gap[0]] is None:
            return "gradient", f"loses the graph: `{name}` gets no gradient"
        return "gradient", f"gives `{name}` another gradient than a loop: it is {_off(gap[1])}"
    return None


def _off(gap: float) -> str:
    return off_by(gap) if gap < math.inf else "not finite"


def _of_error(context: CheckContext, in_dims: InDims, error: ReplayError) -> Evidence:
    case = _spelled(context, in_dims)
    if is_refusal(error):
        return not_asked(f"it refuses {case}: {error.summary}")
    exact = Loop.over(Replay(context.call, None, context.replay.on_run), in_dims.keys())
    with contextlib.suppress(ReplayError):
        if exact is not None:
            _difference(context, exact, in_dims, math.inf)
        return not_asked(f"in another dtype it raised {error.summary}")
    evidence = _failure(context, in_dims, "exception", f"raises {error.summary}")
    assert evidence.fault is not None
    if _is_generated(context) and evidence.fault.is_latent:
        # torch itself declines what it cannot batch, and says so.
        return failed(dataclasses.replace(evidence.fault, severity=Severity.NOTE))
    return evidence


def _is_generated(context: CheckContext) -> bool:
    return context.call.callee.kind is Kind.FUNCTION and not written_vmap_rule(context.call.callee)


def _spelled(context: CheckContext, in_dims: InDims) -> str:
    names = [(context.call.input_name(index), dim) for index, dim in in_dims.items()]
    only = "only " * (len(in_dims) < len(context.replay.points))
    return only + " and ".join(f"`{name}` batched along axis {dim}" for name, dim in names)


def _failure(context: CheckContext, in_dims: InDims, what: str, problem: str) -> Evidence:
    use, call = context.use, context.call
    did_harm = use is not None and use.in_dims == in_dims
    did_harm &= what != "gradient" or bool(use and use.with_gradient)
    actor = "the generated `vmap` rule" if _is_generated(context) else "the `vmap` rule"
    message = f"with {_spelled(context, in_dims)}, {actor} {problem}"
    facts = {"differs": what, "in_dims": {call.input_name(i): dim for i, dim in in_dims.items()}}
    method = written_vmap_rule(call.callee)
    return failed(fault_in(method, incorrect_vmap.RULE, message, facts, did_harm=did_harm))


def _applies(context: CheckContext) -> bool:
    return context.is_first_third_party_call and has_vmap_rule(context.call.callee)


CHECK = Check(VMAP, _run, _applies, order=150)
