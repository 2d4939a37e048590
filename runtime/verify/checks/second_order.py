"""Is the derivative of backward right, and are those of its backwards in turn?"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from gradlint.results.status import Status
from gradlint.runtime.codes import incorrect_second_derivative
from gradlint.runtime.evidence import SECOND_DERIVATIVE, Evidence, Fault, failed, held, undecided
from gradlint.runtime.explain.approximation import gap_of, is_negligible
from gradlint.runtime.explain.solvers import has_stopping_rule
from gradlint.runtime.explain.wording import derivative, off_by
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.formula import check_formula
from gradlint.runtime.numerics.judgement import Agreement, Judgement
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.replay.backward import Backward, HigherBackward
from gradlint.runtime.verify.checks.context import Check, CheckContext


def _run(context: CheckContext) -> Iterator[Evidence]:
    backward = Backward(context.replay, with_incoming=True)
    if is_once := backward.refuses_differentiation():
        if not (context.flow and context.flow.creates_graph):
            yield undecided(
                "its backward is `once_differentiable`; that matters only under `create_graph`"
            )
            return
        backward = Backward(context.replay, with_incoming=False)
    yield from _judge(context, backward, 2, is_once)


def check_of(order: int) -> Check:
    """For the third derivative, or a higher one."""

    def ask(context: CheckContext) -> Iterator[Evidence]:
        backward = Backward(context.replay, with_incoming=True)
        for _ in range(order - 2):
            backward = HigherBackward(backward)
        return _judge(context, backward, order, False)

    return Check(SECOND_DERIVATIVE, ask)


def _judge(
    context: CheckContext, backward: Backward, order: int, is_once: bool
) -> Iterator[Evidence]:
    call = context.call
    for judgement in check_formula(backward, thorough=call.callee.is_custom):
        if judgement.doubt:
            yield undecided(judgement.doubt)
        elif judgement.result is not Agreement.DISAGREES:
            yield held(resolution=max(judgement.resolutions.values(), default=None))
        elif is_negligible(call, judgement, context.intent) or _iterates(context, judgement):
            assert judgement.comparison is not None
            yield held(resolution=judgement.comparison.relative_gap)
        else:
            yield failed(_fault(call, judgement, order, is_once))
            return


def _iterates(context: CheckContext, judgement: Judgement) -> bool:
    return gap_of(judgement) <= tolerances.SOLVER and has_stopping_rule(context.replay)


def _fault(call: Call, judgement: Judgement, order: int, is_once: bool) -> Fault:
    comparison, (index,) = judgement.comparison, judgement.indices
    assert comparison is not None
    name = f"`{call.input_name(index)}`" if index >= 0 else "the incoming gradient"
    gap = comparison.relative_gap
    problem = f"is {off_by(gap)}" if any(comparison.claimed) else "is dropped"
    message = f"the {derivative(order)} with respect to {name} {problem}"
    evidence = {"input": name.strip("`"), "relative_gap": gap, "order": order}
    if is_once:
        message += ": backward is `once_differentiable`, yet runs under `create_graph=True`"
        evidence["once_differentiable"] = True
    if call.callee.is_from_torch:
        message += f" in PyTorch's `{call.callee.name}` (torch {torch.__version__})"
    return Fault(incorrect_second_derivative.RULE, message, evidence)


def _applies(context: CheckContext) -> bool:
    is_region = context.call.callee.kind is Kind.REGION
    return context.wants_second_order and context.status is Status.VERIFIED and not is_region


CHECK = Check(SECOND_DERIVATIVE, _run, _applies, order=130)
