"""Is the backward of compiled, scripted or transformed code the derivative of its forward?"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from gradlint.results.evidence import FORMULA, JVP, VMAP, Answer
from gradlint.results.status import Status
from gradlint.runtime.checks.inquiry import Check, Inquiry
from gradlint.runtime.explain import mismatch, zeros
from gradlint.runtime.numerics.formula import judge_throughout
from gradlint.runtime.numerics.judgement import Agreement
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.replay.interior import functions_inside
from gradlint.runtime.verdict import (
    Evidence,
    Verdict,
    excused,
    failed,
    undecided,
)

_DIFFERS = (
    "it differs from finite differences as a whole, as any stop-gradient inside would; "
    "trace it as eager code to check it op by op"
)


def _ask(inquiry: Inquiry) -> Sequence[Evidence]:
    replay, precedent = inquiry.replay, inquiry.precedent
    if precedent is not None and precedent.status is Status.SURROGATE:
        return [excused(precedent.reason)]
    judgements = judge_throughout(replay)
    results = {judgement.result for judgement in judgements}
    if results == {Agreement.BOTH_ZERO}:
        return [zeros.evidence_of(replay)]
    if results <= {Agreement.AGREES, Agreement.BOTH_ZERO}:
        return mismatch.interpret(replay, judgements, inquiry.intent)
    inside = list(_of_functions_inside(inquiry))
    is_explained = any(each.fails or each.answer is Answer.EXCUSED for each in inside)
    return inside if is_explained else [*inside, undecided(_DIFFERS, is_final=True)]


def _of_functions_inside(inquiry: Inquiry) -> Iterator[Evidence]:
    called = ((inquiry.call.site.line, f"applied inside {inquiry.call.callee.name}"),)
    for inner in functions_inside(inquiry.replay):
        # Dynamo's stand-in for a Function has rules of its own, which the user did not write.
        evidence = inquiry.verify(inner).evidence
        alone = Verdict([each for each in evidence if each.check not in (JVP, VMAP)])
        if alone.status is Status.SURROGATE:
            yield excused(alone.reason)
        for fault in alone.faults:
            yield failed(
                dataclasses.replace(fault, culprit=inner.callee, related=called, input_index=None)
            )


CHECK = Check(FORMULA, _ask, lambda inquiry: inquiry.call.callee.kind is Kind.REGION)
