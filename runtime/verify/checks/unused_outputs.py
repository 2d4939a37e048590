"""Is the gradient still right when some outputs take no part in the loss?"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from gradlint.runtime.codes import unused_output_fault
from gradlint.runtime.evidence import Evidence, failed, held
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.verify.checks.context import Check, CheckContext
from gradlint.runtime.verify.checks.probing import MAX_IN_TURN


def _run(context: CheckContext) -> Iterator[Evidence]:
    probe = context.probe
    count, given = len(probe.cotangents), list(enumerate(probe.cotangents))
    turns = sorted({*range(min(count, MAX_IN_TURN) - 1), count - 1})
    subsets = [({turn}, f"output {turn} is unused") for turn in turns]
    if count > 2:
        subsets += [(set(range(count)) - {n}, f"only output {n} is used") for n in turns]
    for unused, when in subsets:
        expected = probe.vjp([v * 0 if n in unused else v.clone() for n, v in given])
        absent = [None if n in unused else v.clone() for n, v in given]
        backward = functools.partial(probe.vjp, absent)
        if fault := probe.attempt(unused_output_fault.RULE, when, backward, expected):
            yield failed(fault)
            return
    yield held()


def _applies(context: CheckContext) -> bool:
    call = context.call
    is_one_op = call.callee.is_custom or call.callee.kind is Kind.BUILTIN
    return is_one_op and context.previous_verdict is None and len(call.outputs) > 1


CHECK = Check("unused outputs", _run, _applies, finds_latent_faults=True, order=90)
