"""Summarises a backward pass: the shape of its graph, and the size of its gradients."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from gradlint.results.graph import GraphSummary, Place
from gradlint.runtime import internals
from gradlint.runtime.explain.wording import derivative
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.watch import Execution

Leaves = dict[int, tuple[Tensor, Place]]
"""By id, each leaf that was sent a gradient, and the first place to send it one."""


def place_of(call: Call, order: int = 1) -> Place:
    op = call.callee.name + f" ({derivative(order)})" * (order > 1)
    return call.site.place_of(op)


def place_of_unowned(node_name: str) -> Place:
    return ("", node_name, "", 0)


def summarise_graph(
    graph: GraphSummary,
    executions: Sequence[Execution],
    models: Sequence[Module],
    *,
    fills_grad: bool,
) -> None:
    """Only a pass that reaches a new place is looked at, so most steps cost a lookup per node."""
    known = len(graph.places)
    places = [_place_of_node(execution) for execution in executions]
    numbers = [graph.number(place) for place in places]
    if len(graph.places) == known and (graph.gradients or not fills_grad):
        return
    number_of = {each.node: number for each, number in zip(executions, numbers, strict=True)}
    leaves: Leaves = {}
    for execution, place, number in zip(executions, places, numbers, strict=True):
        for receiver, _ in execution.node.next_functions:
            if receiver in number_of:
                graph.connect(number, number_of[receiver])
            elif receiver is not None and internals.is_accumulator(receiver):
                leaf = internals.accumulated_leaf(receiver)
                leaves.setdefault(id(leaf), (leaf, place))
    if fills_grad:
        _measure(graph, models, leaves)


def _place_of_node(execution: Execution) -> Place:
    if execution.owner is None:
        return place_of_unowned(execution.node.name())
    return place_of(execution.owner.call, execution.owner.order)


def _measure(graph: GraphSummary, models: Sequence[Module], leaves: Leaves) -> None:
    by_device: dict[torch.device, list[tuple[str, Tensor, int]]] = collections.defaultdict(list)
    for layer, tensors in _layers(models, leaves):
        gradients = [each.grad for each in tensors if each.is_leaf and each.grad is not None]
        readable = [(v, g.numel()) for g in gradients if (v := _values(g)) is not None]
        if graph.lacks_gradient(layer) and len(readable) == len(gradients):
            graph.gradients[layer] = (0.0, 0)
            for values, elements in readable:
                by_device[values.device].append((layer, values, elements))
    for entries in by_device.values():
        norms = _norms([values for _, values, _ in entries])
        for (layer, _, elements), norm in zip(entries, norms, strict=True):
            norm_so_far, elements_so_far = graph.gradients[layer]
            graph.gradients[layer] = (math.hypot(norm_so_far, norm), elements_so_far + elements)


def _layers(models: Sequence[Module], leaves: Leaves) -> Iterator[tuple[str, list[Tensor]]]:
    """Each module's own trainable parameters, and then the leaves that belong to no module."""
    seen: set[int] = set()
    namesakes: collections.Counter[str] = collections.Counter()
    for model in models:
        root = type(model).__name__
        namesakes[root] += 1
        root += f" ({namesakes[root]})" * (namesakes[root] > 1)
        for path, module in model.named_modules(prefix=root):
            own = [p for p in module.parameters(False) if p.requires_grad and id(p) not in seen]
            seen.update(map(id, own))
            if own:
                yield path, list(own)
    loose = collections.defaultdict(list)
    for key, (leaf, (_, op, _, line)) in leaves.items():
        if key not in seen and leaf.is_leaf and leaf.grad is not None:
            loose[f"leaf used by {op.rpartition('.')[2]} on line {line}"].append(leaf)
    yield from loose.items()


def _values(gradient: Tensor) -> Tensor | None:
    """None where reading could run foreign code, as a sharded tensor's collectives."""
    if gradient.layout == torch.sparse_coo and type(gradient) is Tensor:
        gradient = gradient.detach().coalesce().values()
    is_plain = gradient.layout == torch.strided and internals.is_ordinary(gradient)
    return gradient.detach() if is_plain and gradient.element_size() > 1 else None


def _norms(tensors: Sequence[Tensor]) -> list[float]:
    """Read from their device all at once."""
    norms: list[float] = torch.stack([_norm(each) for each in tensors]).tolist()
    # Squares underflow and overflow, and a vanishing gradient must not be shown as zero.
    doubtful = [n for n, norm in enumerate(norms) if norm in (0, math.inf) and tensors[n].numel()]
    if doubtful:
        peaks = [tensors[n].abs().max() for n in doubtful]
        ratios = [_norm(tensors[n] / peak) for n, peak in zip(doubtful, peaks, strict=True)]
        read = torch.stack([*peaks, *ratios]).tolist()
        for n, peak, ratio in zip(doubtful, read, read[len(doubtful) :], strict=False):
            norms[n] = peak if peak in (0, math.inf) else peak * ratio
    return norms


def _norm(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor)
    return norm
