"""Which call made each autograd node, and how the node's edges map to the call's tensors."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.autograd.graph import Node

from gradlint.runtime import internals
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import storage_of

_KEY = "gradlint"
_PASSED_OVER = "gradlint passed over"
_SCAFFOLDING = "gradlint scaffolding"
_HIDDEN_INPUT = "it uses a tensor that is not among its arguments; pass that tensor to it"
_NEAREST = 32
_SCALING = tuple(
    """Add Sub Mul Neg Mm Bmm Mv Linear Convolution Embedding Index Gather Select Slice Split Unbind
    Sum Mean Relu LeakyRelu Gelu Silu NativeDropout NativeLayerNorm NativeBatchNorm
    CudnnBatchNorm NativeGroupNorm""".split()
)
"""The nodes of ops whose result grows without bound as an operand does."""
_REARRANGING = tuple(
    "ToCopy Clone View UnsafeView Reshape TBackward Transpose Permute Cat Stack Slice Split "
    "Squeeze Unsqueeze ConstantPad Alias".split()
)

Edge = tuple[object, int]
"""A node and one of its inputs or, for a leaf, the tensor's id and zero."""


@dataclass(eq=False)
class Ownership:
    call: Call
    receives: dict[int, int] = field(default_factory=dict)
    """The call's output whose gradient each of the node's inputs is."""
    to_inputs: dict[int, int] = field(default_factory=dict)
    """The call's input that each of the node's edges leads to."""
    to_outputs: dict[int, int] = field(default_factory=dict)
    """The edges that lead to one of the call's own outputs, because it feeds another."""
    viewed_as: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """Where the node receives the gradient of an output's base, the shape of that output."""
    order: int = 1
    """The order of the derivative that the node computes. Under `create_graph`, each makes the
    next."""

    @property
    def is_derived(self) -> bool:
        """The node was made by a backward, and not by the call itself."""
        return self.order > 1


def owner_of(node: Node | None) -> Ownership | None:
    if node is None or internals.is_accumulator(node):
        return None
    owner: Ownership | None = internals.metadata_of(node).get(_KEY)
    return owner


def reassign(node: Node, owner: Ownership) -> None:
    internals.metadata_of(node)[_KEY] = owner


def mark_as_passed_over(node: Node, reason: str) -> None:
    """The node of a custom call that was left unrecorded on purpose."""
    internals.metadata_of(node)[_PASSED_OVER] = reason


def why_passed_over(node: Node) -> str | None:
    reason: str | None = internals.metadata_of(node).get(_PASSED_OVER)
    return reason


def mark_as_scaffolding(node: Node) -> None:
    internals.metadata_of(node)[_SCAFFOLDING] = True


@contextlib.contextmanager
def as_scaffolding(nodes: Sequence[Node]) -> Iterator[None]:
    """Nodes that only feed the call under test, and are neither checked nor counted."""
    for node in nodes:
        mark_as_scaffolding(node)
    try:
        yield
    finally:
        for node in nodes:
            del internals.metadata_of(node)[_SCAFFOLDING]


def is_scaffolding(node: Node) -> bool:
    return _SCAFFOLDING in internals.metadata_of(node)


def edge_of(tensor: Tensor) -> Edge:
    node = tensor.grad_fn
    return (id(tensor), 0) if node is None else (node, tensor.output_nr)


def is_made_of_leaves(tensor: Tensor) -> bool:
    """By nothing but casts, views and copies."""
    for node in walk([tensor.grad_fn]):
        if not (internals.is_accumulator(node) or node.name().startswith(_REARRANGING)):
            return False
    return True


def unbounded_among(tensors: Sequence[Tensor]) -> list[bool]:
    """For each, whether scaling a leaf scales it, and no other of them is computed from it."""
    feeding = {
        _edge_to(source, position)
        for tensor in tensors
        for node in itertools.islice(walk([tensor.grad_fn]), _NEAREST)
        for source, position in node.next_functions
        if source is not None
    }
    return [
        tensor.requires_grad
        and edge_of(tensor) not in feeding
        and (tensor.grad_fn is None or _scales(tensor.grad_fn))
        for tensor in tensors
    ]


def _scales(node: Node) -> bool:
    pending = [node]
    for each in itertools.islice(pending, _NEAREST):
        if internals.is_accumulator(each):
            return True
        if each.name().startswith((*_REARRANGING, *_SCALING)):
            pending += [source for source, _ in each.next_functions if source is not None]
    return False


def _edge_to(node: Node, position: int) -> Edge:
    if internals.is_accumulator(node):
        return (id(internals.accumulated_leaf(node)), 0)
    return (node, position)


def is_new(node: Node | None, since: int) -> bool:
    return (
        node is not None
        and not internals.is_accumulator(node)
        and internals.was_made_since(node, since)
        and owner_of(node) is None
    )


def claim(call: Call, inputs: dict[Edge, int], outputs: Sequence[Edge], since: int) -> None:
    """Give the call the nodes that lie between its outputs and its inputs."""
    output_index = {edge: index for index, edge in enumerate(outputs)}
    owned: dict[Node, Ownership] = {}
    pending: list[Node] = []

    def own(node: Node) -> Ownership:
        if node not in owned:
            owned[node] = internals.metadata_of(node)[_KEY] = Ownership(call)
            pending.append(node)
        return owned[node]

    for (node, position), index in output_index.items():
        own(node).receives[position] = index  # type: ignore[arg-type]
    while pending:
        node = pending.pop()
        for slot, (following, position) in enumerate(node.next_functions):
            if following is None:
                continue
            edge = _edge_to(following, position)
            if (leaf := _cached_cast_of(call, following)) in inputs and edge not in output_index:
                # Autocast shares one cast of a weight among calls, so its sum is nobody's flow.
                if owner_of(following) is None:
                    internals.metadata_of(following)[_KEY] = Ownership(call)
                edge = leaf
            if edge in inputs:
                owned[node].to_inputs[slot] = inputs[edge]
                call.inputs[inputs[edge]].differentiable = True
            elif following in owned or is_new(following, since):
                own(following)
                if edge in output_index:
                    owned[node].to_outputs[slot] = output_index[edge]
            else:
                call.skip_reason = call.skip_reason or _HIDDEN_INPUT


def note_write_to_view(base: Tensor) -> None:
    """Autograd books a write to a view on its base, so backward will skip the view's own node.

    That matters if the base lies inside a call that returned a view of it, as `linear` does for a
    batch of sequences. The base's node then receives the gradient of that call's output.
    """
    owner = owner_of(base.grad_fn)
    if owner is None or owner.is_derived or base.output_nr in owner.receives:
        return
    views = [
        (index, each.like)
        for index, each in enumerate(owner.call.outputs)
        if (storage := storage_of(each.like)) is not None and storage is storage_of(base)
    ]
    for index, view in views:
        is_reshaped = view.is_contiguous() and base.is_contiguous() and view.numel() == base.numel()
        if is_reshaped and len(views) == 1:
            owner.receives[base.output_nr] = index
            owner.viewed_as[base.output_nr] = tuple(view.shape)
        else:
            owner.call.is_entered_midway = True


def _cached_cast_of(call: Call, node: Node) -> Edge:
    if any(call.autocast.dtypes.values()) and node.name() == "ToCopyBackward0":
        source = node.next_functions[0][0]
        if source is not None and internals.is_accumulator(source):
            return _edge_to(source, 0)
    return (None, 0)


def claim_derived(maker: Ownership, gradients: Iterable[Tensor | None], since: int) -> None:
    """Give a call the nodes that one of its own has just made."""
    pending = [gradient.grad_fn for gradient in gradients if gradient is not None]
    while pending:
        node = pending.pop()
        if node is not None and is_new(node, since):
            internals.metadata_of(node)[_KEY] = Ownership(maker.call, order=maker.order + 1)
            maker.call.is_entered_midway = True
            pending += [following for following, _ in node.next_functions]


def walk_unowned(roots: Iterable[Node | None]) -> list[Node]:
    """The nodes that no call owns, from the roots up to the recorded graph."""
    found: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in found and owner_of(node) is None:
            found[node] = None
            pending += [following for following, _ in node.next_functions]
    return list(found)


def walk(roots: Iterable[Node | None]) -> Iterator[Node]:
    """Every node at or behind the roots, accumulators included."""
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]
