"""Is the backward of compiled, scripted or transformed code the derivative of its forward?"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from gradlint.results.evidence import FORMULA, JVP, VMAP, Answer
from gradlint.results.status import Status
from gradlint.runtime.evidence import Evidence, Verdict, declared, excused, failed, undecided
from gradlint.runtime.explain import mismatch, zeros
from gradlint.runtime.numerics.formula import judge_throughout
from gradlint.runtime.numerics.judgement import Agreement, Judgement
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.replay.interior import functions_inside
from gradlint.runtime.replay.replay import Replay
from gradlint.runtime.verify.checks.compilation import against_eager
from gradlint.runtime.verify.checks.context import Check, CheckContext

_DIFFERS = (
    "it differs from finite differences as a whole, as any stop-gradient inside would; "
    "trace it as eager code to check it op by op"
)
_BESIDE_TWIN = (
    "its ops were checked one by one, but as a whole it differs from finite differences, as any "
    "stop-gradient inside would; call it without the transform to check the rest"
)
_OTHER_OUTPUTS = (
    "its ops were checked one by one, but eager code gives other outputs, so the compiler's "
    "gradient has no yardstick; if it draws random numbers, set "
    "`torch._inductor.config.fallback_random = True`"
)


def _run(context: CheckContext) -> Sequence[Evidence]:
    replay, previous_verdict, call = context.replay, context.previous_verdict, context.call
    compared = against_eager(replay, context.flow) if call.callee.is_pure else None
    if compared is not None and any(each.fails for each in compared):
        compared = _unless_eager_is_wrong(context) or compared
    if compared is not None and (call.has_twin or any(each.fails for each in compared)):
        return compared
    if previous_verdict is not None and previous_verdict.status is Status.SURROGATE:
        return [_excuse_of(previous_verdict)]
    if call.callee.is_pure and not context.outputs_match:
        # It draws other numbers than eager code, so only its own differences can vouch for it.
        if call.callee.exact is None:
            return [undecided(_OTHER_OUTPUTS, is_final=True)]
        replay = Replay(call, None, replay.on_run)
    judgements = judge_throughout(replay)
    results = {judgement.result for judgement in judgements}
    if results == {Agreement.BOTH_ZERO}:
        return [zeros.evidence_of(replay)]
    if _agree(judgements):
        return mismatch.interpret(replay, judgements, context.intent)
    if call.has_twin:
        return [undecided(_OTHER_OUTPUTS if call.callee.is_pure else _BESIDE_TWIN, is_final=True)]
    inside = list(_of_functions_inside(context))
    is_explained = any(each.fails or each.answer is Answer.EXCUSED for each in inside)
    return inside if is_explained else [*inside, undecided(_DIFFERS, is_final=True)]


def _unless_eager_is_wrong(context: CheckContext) -> Sequence[Evidence]:
    """A compiler that decomposes an op escapes the faults of its eager backward."""
    eager, call = context.replay, context.call
    if call.callee.exact is None or _agree(judge_throughout(eager)):
        return []
    compiled = Replay(call, None, eager.on_run)
    judgements = judge_throughout(compiled)
    return mismatch.interpret(compiled, judgements, context.intent) if _agree(judgements) else []


def _excuse_of(surrogate: Verdict) -> Evidence:
    return excused(surrogate.reason) if surrogate.undeclared_excuse else declared(surrogate.reason)


def _agree(judgements: Sequence[Judgement]) -> bool:
    return all(each.result in (Agreement.AGREES, Agreement.BOTH_ZERO) for each in judgements)


def _of_functions_inside(context: CheckContext) -> Iterator[Evidence]:
    called = ((context.call.site.line, f"applied inside {context.call.callee.name}"),)
    for inner in functions_inside(context.replay):
        # Dynamo's stand-in for a Function has rules of its own, which the user did not write.
        evidence = context.verify(inner).evidence
        alone = Verdict([each for each in evidence if each.check not in (JVP, VMAP)])
        if alone.status is Status.SURROGATE:
            yield _excuse_of(alone)
        for fault in alone.faults:
            yield failed(
                dataclasses.replace(fault, culprit=inner.callee, related=called, input_index=None)
            )


CHECK = Check(FORMULA, _run, lambda context: context.call.callee.kind is Kind.REGION, order=60)
