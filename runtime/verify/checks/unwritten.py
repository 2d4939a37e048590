"""Does backward write every element of the gradients that it returns?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradlint.runtime.codes import unwritten_gradient
from gradlint.runtime.evidence import Evidence, Fault, failed, held
from gradlint.runtime.numerics import tolerances
from gradlint.runtime.numerics.vectors import in_float64
from gradlint.runtime.record.call import Call
from gradlint.runtime.verify.checks.context import Check, CheckContext

_FILLER = 3.0
_RUNS = 3


def _run(context: CheckContext) -> Iterator[Evidence]:
    replay, probe = context.replay, context.probe
    refilled = replay.at({})
    refilled.filler = _FILLER
    first = refilled.run().vjp(probe.fresh())
    if probe.difference(first, probe.baseline) is None:
        yield held()
        return
    again = [refilled.run().vjp(probe.fresh()) for _ in range(_RUNS)]
    # Memory that native code allocates cannot be filled. It differs by itself, but unlike the
    # draws of a generator that is out of reach, in only a part of the gradient.
    is_native = any(probe.difference(each, first) for each in again)
    for index, expected in probe.baseline.items():
        found = [gradient for each in (first, *again) if (gradient := each[index]) is not None]
        if expected is None or not found or not (differs := _differs(expected, found)).any():
            continue
        if not is_native or _is_one_block(differs):
            yield failed(_fault(context.call, index, differs))
            return
    yield held()


def _differs(expected: Tensor, found: Sequence[Tensor]) -> Tensor:
    expected = in_float64(expected)
    slack = tolerances.RESOLUTION * expected.nan_to_num(0, 0, 0).abs().mean()
    same = [torch.isclose(in_float64(each), expected, 0.5, float(slack), True) for each in found]
    return ~torch.stack(same).all(0)


def _is_one_block(differs: Tensor) -> bool:
    """Whether they lie within the lesser part of one axis, at its end."""
    firsts = differs.nonzero().amin(0).tolist()
    return any(2 * first >= size for first, size in zip(firsts, differs.shape, strict=True))


def _fault(call: Call, index: int, differs: Tensor) -> Fault:
    name, places = call.input_name(index), differs.nonzero()
    first, last = places[0].tolist(), places[-1].tolist()
    message = (
        f"backward leaves {len(places)} of the {differs.numel()} elements of the gradient of "
        f"`{name}` to uninitialised memory"
    )
    message += f", from {first} to {last}" if first else ""
    evidence = {"input": name, "count": len(places), "first": first, "last": last}
    return Fault(unwritten_gradient.RULE, message, evidence, input_index=index)


CHECK = Check("unwritten elements", _run, lambda context: context.call.callee.is_custom, order=20)
