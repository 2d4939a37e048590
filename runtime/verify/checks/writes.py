"""Does the Function write to an input, or to its incoming gradient, without telling autograd?"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from gradlint.core.findings import Severity
from gradlint.runtime.codes import (
    gradient_overwritten,
    input_overwritten,
)
from gradlint.runtime.evidence import Evidence, Fault, failed, held
from gradlint.runtime.record.memory import same_values
from gradlint.runtime.verify.checks.context import Check, CheckContext


def _run(context: CheckContext) -> Iterator[Evidence]:
    yield from [failed(fault) for fault in _writes(context)] or [held()]


def _writes(context: CheckContext) -> Iterator[Fault]:
    """Finds writes by their changed values, so those of NumPy and native kernels count too."""
    replay, call, probe = context.replay, context.call, context.probe
    run, cotangents = replay.run(), probe.fresh()
    declared = {id(output) for output in run.outputs} | set(map(id, run.results))
    watched = {
        index: tensor
        for index, tensor in run.inputs.items()
        if tensor.layout == torch.strided
        and call.inputs[index].is_argument
        and not (id(tensor) in declared or call.inputs[index].written)
    }
    for phase in ("forward", "backward"):
        if phase == "backward":
            run.vjp(cotangents)
        for index, tensor in list(watched.items()):
            if not same_values(tensor.detach(), replay.value_of(index)):
                del watched[index]
                yield _input_written(context, index, phase)
    pairs = zip(cotangents, probe.cotangents, strict=True)
    if not all(same_values(used.to_dense(), given.to_dense()) for used, given in pairs):
        message = "backward writes into its incoming gradient"
        flow = context.flow
        shared = flow.incoming.values() if flow is not None and flow.shares_incoming else ()
        did_harm = any(each.is_overwritten() for each in shared)
        message += ", which another branch has yet to read" * did_harm
        yield Fault(gradient_overwritten.RULE, message, is_latent=not did_harm)


def _input_written(context: CheckContext, index: int, phase: str) -> Fault:
    call = context.call
    name, snapshot = call.input_name(index), call.inputs[index].snapshot
    undeclared = " without `ctx.mark_dirty`" if phase == "forward" else ""
    lines = [w.site.line for w in snapshot.later_writes() if w.certain and w.inside is call.callee]
    return Fault(
        input_overwritten.RULE,
        f"{phase} overwrites its input `{name}`{undeclared}",
        {"input": name, "phase": phase},
        severity=Severity.NOTE if context.probe.baseline.get(index) is None else None,
        line=lines[0] if lines else None,
        # An op that saved the old values is found out by its own check.
        is_latent=not (phase == "forward" and snapshot.was_read_after_a_write()),
    )


CHECK = Check(
    "writes", _run, lambda context: context.is_first_custom_call, finds_latent_faults=True, order=70
)
