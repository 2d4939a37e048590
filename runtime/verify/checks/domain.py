"""Does each input lie in the domain that is declared for it?"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from gradlint.config.intent import Intent
from gradlint.core.names import did_you_mean
from gradlint.results.evidence import DOMAIN, Answer
from gradlint.runtime.codes import domain_not_met
from gradlint.runtime.domains import resolve, rounding_of
from gradlint.runtime.evidence import Evidence, Fault, failed, undecided
from gradlint.runtime.numerics.closeness import is_finite
from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.replay.replay import densified
from gradlint.runtime.verify.checks.context import Check, CheckContext


def domains_met(call: Call, intent: Intent) -> dict[int, tuple[str, ...]]:
    """For each input that lies in what is declared for it, the domains that this means."""
    met: dict[int, tuple[str, ...]] = {}
    for name, names in intent.domains:
        for index in _inputs_named(call, name) or ():
            value = densified(call.inputs[index].snapshot.value())
            # Half precision anywhere in the call may have made its input, too.
            if found := resolve(names, value, rounding_of(call.coarsest_dtype)):
                met[index] = (*met.get(index, ()), *(domain.name for domain in found))
    return met


def _inputs_named(call: Call, name: str) -> list[int] | None:
    """None if forward has no such parameter."""
    arguments = {str(position): value for position, value in enumerate(call.args)}
    given = arguments.get(name, call.argument(name))
    items = given if isinstance(given, (list, tuple)) else [given]
    indices = [item.index for item in items if isinstance(item, Slot)] or [
        index
        for index in range(len(call.inputs))
        if name in (label := call.input_name(index), label.partition("[")[0])
    ]
    is_known = name in (*arguments, *call.kwargs, *call.callee.parameter_names)
    return indices if indices or is_known else None


def _run(context: CheckContext) -> Iterator[Evidence]:
    call = context.call
    for name, names in context.intent.domains:
        if (indices := _inputs_named(call, name)) is None:
            yield Evidence(Answer.NOT_ASKED, fault=_unknown(call, name))
        number = call.argument(name)
        if isinstance(number, (int, float)) and not resolve(names, torch.tensor(number)):
            yield failed(_outside(call, name, names, torch.tensor(number)))
        for index in indices or ():
            value = densified(call.inputs[index].snapshot.value())
            if resolve(names, value, rounding_of(call.coarsest_dtype)):
                yield Evidence(Answer.HELD, index, reason=" and ".join(call.domains[index]))
            elif is_finite(value):
                yield failed(_outside(call, call.input_name(index), names, value, index))
            else:
                yield undecided("an input with a declared domain holds NaN or Inf", is_final=True)


def _unknown(call: Call, name: str) -> Fault:
    hint = did_you_mean(name, call.callee.parameter_names, cutoff=0)
    return Fault(
        domain_not_met.RULE,
        f"a domain is declared for `{name}`, which is no input of forward{hint}",
        {"input": name, "phase": "forward"},
        help="name a parameter of forward, or give the argument's position, from 0",
    )


def _outside(
    call: Call, name: str, names: tuple[str, ...], value: Tensor, index: int | None = None
) -> Fault:
    tolerance = rounding_of(call.coarsest_dtype)
    broken = [each for each in names if resolve([each], value, tolerance) is None] or names
    return Fault(
        domain_not_met.RULE,
        f"`{name}` is declared {' and '.join(broken)}, and in this call it is not",
        {"input": name, "domain": list(broken)},
        line=call.site.line,
        input_index=index,
    )


CHECK = Check(DOMAIN, _run, lambda context: bool(context.intent.domains), order=10)
