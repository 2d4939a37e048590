"""Does backward return the same gradient when it runs twice on one graph?"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from gradlint.core.findings import Severity
from gradlint.results.status import Status
from gradlint.runtime.codes import latent_fault
from gradlint.runtime.evidence import Evidence, Fault, failed, held
from gradlint.runtime.record.memory import same_values
from gradlint.runtime.replay.replay import ReplayError
from gradlint.runtime.verify.checks.context import Check, CheckContext
from gradlint.runtime.verify.checks.probing import raised

_WHEN = "it runs a second time, as under `retain_graph=True`"


def _run(context: CheckContext) -> Iterator[Evidence]:
    probe, run = context.probe, context.replay.run()
    fault: Fault | None
    try:
        run.vjp(probe.fresh(), retain_graph=True)
        again = run.vjp(probe.fresh())
    except ReplayError as error:
        # Freeing its state early is a common way to save memory, and cannot go unnoticed.
        fault, is_meant = raised(latent_fault.RULE, _WHEN, error), True
    else:
        fault = probe.attempt(latent_fault.RULE, _WHEN, lambda: again, probe.baseline)
        # A surrogate may follow a schedule, or running statistics.
        may_adapt = context.status is Status.SURROGATE
        is_meant = fault is not None and (may_adapt or _updates_a_memory(context))
    if fault is None:
        yield held()
    else:
        yield failed(dataclasses.replace(fault, severity=Severity.NOTE) if is_meant else fault)


def _updates_a_memory(context: CheckContext) -> bool:
    """Whether backward stores something of the inputs in a buffer, as a feature bank does."""
    replay = context.replay
    moved = replay.moved({i: replay.direction(i, seed=12) for i in replay.points}, 2**-4)
    try:
        here, there = replay.run(), replay.run(moved)
        buffers = [i for i in here.inputs if i not in replay.points and i in there.inputs]
        buffers = [i for i in buffers if same_values(here.inputs[i], there.inputs[i])]
        here.vjp(context.probe.fresh())
        there.vjp(context.probe.fresh())
    except ReplayError:
        return False
    return any(not same_values(here.inputs[i], there.inputs[i]) for i in buffers)


CHECK = Check(
    "second backward",
    _run,
    lambda context: context.is_first_third_party_call,
    finds_latent_faults=True,
    order=120,
)
