"""Summarises a backward pass: the shape of its graph, and the leaves that it reached."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from gradlint.core.extent import Place
from gradlint.results.graph import GraphSummary
from gradlint.runtime import internals
from gradlint.runtime.explain.wording import derivative
from gradlint.runtime.record.backward_observer import Execution
from gradlint.runtime.record.call import Call


def place_of(call: Call, order: int = 1) -> Place:
    op = call.callee.name + f" ({derivative(order)})" * (order > 1)
    return call.site.place_of(op)


def place_of_unowned(node_name: str) -> Place:
    return ("", node_name, "", 0)


def summarise_graph(graph: GraphSummary, executions: Sequence[Execution]) -> None:
    """Only a pass that reaches a new place is looked at, so most steps cost a lookup per node."""
    known = len(graph.places)
    places = [_place_of_node(execution) for execution in executions]
    numbers = [graph.number(place) for place in places]
    if len(graph.places) == known:
        return
    number_of = {each.node: number for each, number in zip(executions, numbers, strict=True)}
    for execution, number in zip(executions, numbers, strict=True):
        for receiver, _ in execution.node.next_functions:
            if receiver in number_of:
                graph.connect(number, number_of[receiver])


def named_leaves(executions: Sequence[Execution]) -> Iterator[tuple[Tensor, str]]:
    """Each leaf that was sent a gradient, under a name that serves if it is in no module."""
    for execution in executions:
        for receiver, _ in execution.node.next_functions:
            if receiver is not None and internals.is_accumulator(receiver):
                _, op, _, line = _place_of_node(execution)
                name = f"leaf used by {op.rpartition('.')[2]} on line {line}"
                yield internals.accumulated_leaf(receiver), name


def _place_of_node(execution: Execution) -> Place:
    if execution.owner is None:
        return place_of_unowned(execution.node.name())
    return place_of(execution.owner.call, execution.owner.order)
