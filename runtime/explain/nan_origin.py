"""Finds the calls in which a NaN or Inf was born that went on to reach a leaf's gradient."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradlint.runtime import internals
from gradlint.runtime.numerics import readings
from gradlint.runtime.record import ownership
from gradlint.runtime.record.backward_observer import Execution
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.record.memory import Snapshot

_LEAST_LOSS_SCALE = 128


def origins(executions: Sequence[Execution], read: readings.Read = readings.read) -> list[Call]:
    senders = _senders(executions, read)
    # One that a mask wipes out before it reaches a leaf does no harm.
    ran = {execution.node for execution in executions}
    leaves = [node for node in senders if node not in ran and not _is_cleaned(node)]
    pending = [each for node in leaves for each in senders[node]]
    return _trace_back(pending, senders, executions) if pending else []


def origins_of_anomaly(executions: Sequence[Execution], node: Node) -> list[Call]:
    """Anomaly mode has ended the pass at this node, which returned NaN."""
    ahead = [Execution(each, ownership.owner_of(each), []) for each in ownership.walk([node])]
    stopped = [each for each in ahead if each.node is node]
    return _trace_back(stopped, _senders(executions, readings.read), [*executions, *ahead])


def _senders(executions: Sequence[Execution], read: readings.Read) -> dict[Node, list[Execution]]:
    """For each node that was sent a NaN or Inf, who sent it."""
    senders: dict[Node, list[Execution]] = collections.defaultdict(list)
    for execution, slot in _broken_edges(executions, read):
        if (receiver := execution.node.next_functions[slot][0]) is not None:
            senders[receiver].append(execution)
    return senders


def _trace_back(
    pending: list[Execution], senders: dict[Node, list[Execution]], graph: Sequence[Execution]
) -> list[Call]:
    seen, producers = set(pending), _producers(graph)
    born: dict[Call, None] = {}
    while pending:
        execution = pending.pop()
        owner = execution.owner
        if execution.node in senders:
            pending += [each for each in senders[execution.node] if each not in seen]
            seen.update(senders[execution.node])
        elif owner is not None and owner.call.callee.kind is not Kind.CHECKPOINT:
            born[_origin_in_forward(owner.call, producers)] = None
    return list(born)


def _is_cleaned(node: Node) -> bool:
    """Whether this is a leaf whose `.grad` is finite after all, as a hook can see to."""
    if not internals.is_accumulator(node):
        return False
    leaf = internals.accumulated_leaf(node)
    has_hooks = internals.has_hooks(leaf)
    return has_hooks and leaf.grad is not None and bool(leaf.grad.to_dense().isfinite().all())


def _broken_edges(
    executions: Sequence[Execution], read: readings.Read
) -> list[tuple[Execution, int]]:
    """One synchronisation for each device, however many nodes ran."""
    groups: dict[object, list[tuple[Execution, int, Tensor]]] = collections.defaultdict(list)
    for execution in executions:
        for slot, total in enumerate(execution.totals):
            if total is not None:
                groups[total.device, total.dtype].append((execution, slot, total))
    stacks = [torch.stack([total for *_, total in group]) for group in groups.values()]
    return [
        (execution, slot)
        for group, totals in zip(groups.values(), read(stacks), strict=True)
        for (execution, slot, _), total in zip(group, totals, strict=True)
        if not math.isfinite(total)
    ]


def _producers(executions: Sequence[Execution]) -> dict[tuple[Call, int], Call]:
    return {
        (execution.owner.call, index): producer.call
        for execution in executions
        if execution.owner is not None
        for slot, index in execution.owner.to_inputs.items()
        if (producer := ownership.owner_of(execution.node.next_functions[slot][0])) is not None
    }


def _origin_in_forward(call: Call, producers: dict[tuple[Call, int], Call]) -> Call:
    """If the call was fed a bad value, the call that first computed one."""
    origin = call
    while True:
        inputs = list(enumerate(item.snapshot for item in call.inputs))
        has_nan = [index for index, snapshot in inputs if holds(snapshot, Tensor.isnan)]
        has_inf = [index for index, snapshot in inputs if holds(snapshot, Tensor.isinf)]
        if has_nan or holds_any(call.outputs, Tensor.isnan):
            origin = call
        earlier = [producers[call, i] for i in has_nan or has_inf if (call, i) in producers]
        if earlier:
            call = earlier[0]
            continue
        # An infinite mask is put there on purpose; the fault is with what could not cope.
        is_given = has_inf or any(
            isinstance(a, float) and abs(a) == torch.inf for a in _scalars(call)
        )
        return origin if is_given else call


def is_given_non_finite(call: Call) -> bool:
    inputs = [item.snapshot for item in call.inputs]
    return holds_any(inputs, lambda values: ~values.isfinite())


def _scalars(call: Call) -> list[object]:
    return [*call.args, *call.kwargs.values()]


def holds(snapshot: Snapshot, test: Callable[[Tensor], Tensor]) -> bool:
    like = snapshot.like
    if like.is_meta or like.layout != torch.strided or not like.is_floating_point():
        return False
    return bool(test(snapshot.value()).any())


def holds_any(snapshots: Sequence[Snapshot], test: Callable[[Tensor], Tensor]) -> bool:
    return any(holds(snapshot, test) for snapshot in snapshots)


def is_loss_scaled(executions: Sequence[Execution]) -> bool:
    """Whether the pass began by multiplying with a large constant, as any loss scaler's does."""
    first = [each for each in executions[:2] if each.node.name().startswith("Mul")]
    totals = [total for each in first for total in each.totals if total is not None]
    return any(not float(total) < _LEAST_LOSS_SCALE for total in totals)
