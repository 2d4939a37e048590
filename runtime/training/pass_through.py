"""Recognises `x + (f(x) - x).detach()` in any of its spellings, by the factors of its terms."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gradlint.runtime.record.call import Call, Slot
from gradlint.runtime.record.detours import Detour, Entry, Value
from gradlint.runtime.record.linear_forms import linear_terms
from gradlint.runtime.record.memory import Snapshot
from gradlint.runtime.training.pass_graph import PassGraph, maker_of

_MOST_TERMS = 32
_LONGEST_SUM = 3


class PassThrough(NamedTuple):
    """A sum in which a value cancels against its own detached copy, and leaves only its slope."""

    call: Call
    value: Snapshot
    slope: float


def pass_throughs(
    detour: Detour, entries: Sequence[Entry], graph: PassGraph, constants: Sequence[Entry]
) -> Iterator[PassThrough]:
    """Along the sums that follow the entries. `constants` are the entries of all detours."""
    inputs = {**graph.inputs, **{step.call: step.inputs for step in detour.ancestry}}
    terms = {(each.call, each.index): each.trail.terms for each in constants}
    calls = [each.call for each in entries]
    for _ in range(_LONGEST_SUM):
        calls = [call for call in dict.fromkeys(calls) if _terms_of(call)]
        yield from filter(None, (_cancelled_in(call, inputs, terms) for call in calls))
        calls = [user for call in calls for user in graph.users[call]]


def _terms_of(call: Call) -> list[tuple[int, float]]:
    terms = linear_terms(call.callee.bare_name, call.args, call.kwargs) or ()
    return [(operand.index, factor) for operand, factor in terms if isinstance(operand, Slot)]


def _cancelled_in(
    result: Call,
    inputs: Mapping[Call, Mapping[int, Value]],
    constants: Mapping[tuple[Call, int | None], Mapping[Value, float]],
) -> PassThrough | None:
    """Expands the sum, latest term first, with each term's factor in the value and in the slope."""
    in_value: dict[Value, float] = collections.defaultdict(float, {(result, 0): 1.0})
    in_slope: dict[Value, float] = collections.defaultdict(float, in_value)
    snapshots: dict[Value, Snapshot] = {}
    for _ in range(_MOST_TERMS):
        if not in_value:
            break
        value = max(in_value, key=lambda each: maker.number if (maker := maker_of(each)) else -1)
        factor, slope = in_value.pop(value), in_slope.pop(value, 0.0)
        if slope and abs(factor) < 1e-9 * abs(slope):
            return PassThrough(result, snapshots[value], slope)
        call = maker_of(value)
        for index, inner in _terms_of(call) if call in inputs and call else ():
            assert call is not None
            if (operand := inputs[call].get(index)) is not None:
                in_value[operand] += factor * inner
                in_slope[operand] += slope * inner
                snapshots[operand] = call.inputs[index].snapshot
            for operand, innermost in constants.get((call, index), {}).items():
                in_value[operand] += factor * inner * innermost
    return None
