"""Are the other gradients still right when one input needs none?"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from gradlint.runtime.codes import latent_fault
from gradlint.runtime.evidence import Evidence, failed, held
from gradlint.runtime.record.call import Slot
from gradlint.runtime.replay.replay import ReplayError
from gradlint.runtime.verify.checks.context import Check, CheckContext
from gradlint.runtime.verify.checks.probing import MAX_IN_TURN


def _run(context: CheckContext) -> Iterator[Evidence]:
    call, probe = context.call, context.probe
    for frozen in list(context.replay.points)[:MAX_IN_TURN]:
        expected = {index: g for index, g in probe.baseline.items() if index != frozen}
        when = f"`{call.input_name(frozen)}` needs no gradient"
        try:
            run = context.replay.run(frozen=[frozen])
        except ReplayError:
            continue  # A forward that refuses is loud, and says so at once.
        backward = functools.partial(run.vjp, probe.fresh())
        fault = probe.attempt(latent_fault.RULE, when, backward, expected)
        # Who passes `*weights` can pass the trainable ones only, and solvers do.
        is_variadic = Slot(frozen) in call.args[len(call.callee.parameter_names) :]
        if fault and not (is_variadic and "exception" in fault.evidence):
            yield failed(fault)
            return
    yield held()


def _applies(context: CheckContext) -> bool:
    return context.is_first_third_party_call and len(context.replay.points) > 1


CHECK = Check("frozen inputs", _run, _applies, finds_latent_faults=True, order=110)
