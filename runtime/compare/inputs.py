"""Tells whether two programs were given the same things: data, random numbers and weights."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from gradlint.core.findings import Location
from gradlint.runtime.compare.pairing import LEAST_TOLERANCE, Pairing, reachable
from gradlint.runtime.compare.recording import Role, Value

_SELECTIONS = frozenset(
    "__getitem__ unbind select narrow index_select gather take chunk split tensor_split".split()
)
_COARSE = 10 * LEAST_TOLERANCE


class Input(enum.Enum):
    DATA = "see different data"
    RANDOM = "draw different random numbers"
    WEIGHTS = "start from different weights"


class Mismatch(NamedTuple):
    input: Input
    line: Location | None
    is_in_candidate: bool


def mismatch_of(candidate: Pairing, reference: Pairing) -> Mismatch | None:
    """The first thing that one of the programs is given and the other is not."""
    sides = (candidate, reference)
    foreign = [list(_foreign_inputs(side)) for side in sides]
    # In a coarse dtype, what is computed from other data can look equal by chance.
    counts_anywhere = candidate.tolerance > _COARSE and all(foreign)
    for side, entries in zip(sides, foreign, strict=True):
        parted = set(side.parted)
        for kind, consumer in entries:
            if counts_anywhere or consumer in parted:
                return Mismatch(kind, consumer.place.line, side is candidate)
    firsts = [next((value for value in side.parted if value.is_learned), None) for side in sides]
    if (first := firsts[0]) and all(each and each.role is Role.RANDOM for each in firsts):
        rates = [
            {draw.rate for each in side.own.run.first.passes for draw in each.draws}
            for side in sides
        ]
        if rates[0] == rates[1]:
            return Mismatch(Input.RANDOM, first.place.line, True)
    return None


def _foreign_inputs(pairing: Pairing) -> Iterator[tuple[Input, Value]]:
    """Each value that is computed from the weights and from something that the other lacks."""
    graph, unexplained = pairing.own, _unexplained(pairing)
    for consumer in (value for value in graph.values if value.is_learned):
        inputs = graph.sources(consumer)
        is_first_layer = not any(each.is_learned and each in graph.with_data for each in inputs)
        for each in inputs:
            if each.moments is None or pairing.is_shared(each):
                continue
            if each.role is Role.WEIGHT:
                yield Input.WEIGHTS, consumer
            elif each.is_learned or each not in graph.with_data:
                continue
            elif is_first_layer and each.moments.size > 1:
                yield Input.DATA, consumer
            elif each in unexplained and (each.moments.size > 1 or _is_drawn(pairing, each)):
                yield Input.RANDOM if _is_drawn(pairing, each) else Input.DATA, consumer


def _unexplained(pairing: Pairing) -> set[Value]:
    """The data that does not come from a batch that both programs hold.

    Labels that one program shifts and the other does not are the same data, treated differently.
    Another batch from the same data set is not.
    """
    graph, unexplained = pairing.own, set[Value]()

    def is_sample_of(whole: Value, op: str) -> bool:
        taken = [each.moments for each in graph.consumers[whole] if each.op == op]
        return bool(whole.moments and 2 * sum(m.size for m in taken if m) <= whole.moments.size)

    for value in graph.values:
        if value.is_learned or value not in graph.with_data:
            continue
        inputs = graph.sources(value)
        is_sample = value.op in _SELECTIONS and is_sample_of(inputs[0], value.op)
        is_scalar = value.moments is not None and value.moments.size == 1
        # One label is equal to some other by chance.
        if pairing.is_shared(value) and not (is_sample and is_scalar):
            continue
        if value.role is not Role.COMPUTED or is_sample or not unexplained.isdisjoint(inputs):
            unexplained.add(value)
    return unexplained


def _is_drawn(pairing: Pairing, value: Value) -> bool:
    """Whether it comes from random numbers that were drawn whole, and not from a data set."""

    def sources(each: Value) -> list[Value]:
        return [] if each.op in _SELECTIONS else pairing.own.sources(each)

    ancestors = reachable([value], sources)
    return any(each.role is Role.RANDOM and not pairing.is_shared(each) for each in ancestors)
