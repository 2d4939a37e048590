"""Finds the terms of a loss that can send no gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from torch.autograd.graph import Node

from gradlint.runtime.record import ownership
from gradlint.runtime.record.call import Call, Input
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.provenance import NO_PROVENANCE, Provenance

_SUMS = frozenset({"add", "sub", "rsub", "radd", "iadd", "isub", "stack", "cat"})
_REGROUPINGS = frozenset(
    {"sum", "mean", "neg", "to", "float", "double", "clone", "view", "reshape", "squeeze"}
)
_SCALINGS = frozenset({"mul", "rmul", "imul", "div", "truediv", "itruediv"})


def dead_terms(roots: Iterable[Node | None]) -> Iterator[tuple[Call, Provenance]]:
    """Each sum within the loss, with the provenance of each term that has no live parameter.

    A Python number counts as a term without provenance.
    """
    seen_nodes, seen_calls, pending = set(), set(), list(roots)
    while pending:
        node = pending.pop()
        owner = ownership.owner_of(node)
        if node is None or owner is None or owner.is_derived or node in seen_nodes:
            continue
        seen_nodes.add(node)
        call, name = owner.call, owner.call.callee.bare_name
        if not call.provenance.live:
            continue
        if name in _SUMS and call not in seen_calls and _is_per_sample(call):
            seen_calls.add(call)
            yield from ((call, item.provenance) for item in call.inputs if _is_dead(item))
            if any(isinstance(argument, float) and argument for argument in call.args):
                yield call, NO_PROVENANCE
        if name in _SUMS or name in _REGROUPINGS or (name in _SCALINGS and _scales(call)):
            pending += [following for following, _ in node.next_functions]


def _is_dead(item: Input) -> bool:
    """Whether a term can send no gradient.

    A sum's initial zero and a batch of targets are no terms.
    """
    like = item.snapshot.like
    with contextlib.suppress(ValuesLost):
        if item.provenance != NO_PROVENANCE:
            # A metric that is weighted by zero adds nothing, and is not meant to.
            return not item.provenance.live and (like.is_meta or bool(item.snapshot.value().any()))
        return like.numel() == 1 and not like.is_meta and bool(item.snapshot.value())
    return False


def _is_per_sample(call: Call) -> bool:
    """Sums of larger tensors are the model's arithmetic, not a loss's."""
    return all(output.like.dim() <= 1 or output.like.numel() == 1 for output in call.outputs)


def _scales(call: Call) -> bool:
    constants = [item for item in call.inputs if not item.differentiable]
    return len(call.differentiable) == 1 and all(c.snapshot.like.numel() == 1 for c in constants)
