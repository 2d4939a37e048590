"""Watches one real backward pass: which nodes ran, and which gradients flowed through them."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from gradlint.runtime import internals
from gradlint.runtime.record import ownership
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Kind
from gradlint.runtime.record.memory import Snapshot, storage_of
from gradlint.runtime.record.ownership import Ownership
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.record.scope import OpaqueCall
from gradlint.runtime.record.shards import snapshot_inside

_NodeGradients = Sequence[Tensor | None]


def _lists() -> dict[int, list[Snapshot]]:
    return collections.defaultdict(list)


@dataclass(eq=False)
class ObservedGradients:
    """What one call's nodes received and sent."""

    is_kept: bool
    """Whether the gradients are kept, because the call is going to be replayed."""
    nodes: int = 0
    derived_nodes: collections.Counter[int] = field(default_factory=collections.Counter)
    """By the order of their derivative, from the second on."""
    derives_further: bool = False
    incoming: dict[int, Snapshot] = field(default_factory=dict)
    internal: dict[int, list[Snapshot]] = field(default_factory=_lists)
    """The part of an output's incoming gradient that came from the call's other outputs."""
    outgoing: dict[int, list[Snapshot]] = field(default_factory=_lists)
    creates_graph: bool = False
    is_partial: bool = False
    """Only some inputs were asked for, so the others' gradients may rightly be absent."""
    is_mixed: bool = False
    """The call has no single gradient: one entered it midway, or it got a batch of them."""
    is_lost: bool = False
    """A gradient could not be kept."""
    shares_incoming: bool = False
    """Another node had yet to read an incoming gradient when a custom backward got it."""
    is_unfinished: bool = False
    """Backward raised before all of the call's nodes had run."""
    recomputed: list[Snapshot] | None = None
    """What a reentrant checkpoint computed the second time."""

    @property
    def snapshots(self) -> list[Snapshot]:
        sent = (*self.internal.values(), *self.outgoing.values())
        return [*self.incoming.values(), *(part for parts in sent for part in parts)]

    def drop_values(self) -> None:
        self.is_kept, self.incoming, self.internal, self.outgoing = False, {}, _lists(), _lists()


@dataclass(eq=False)
class Execution:
    """One run of one node."""

    node: Node
    owner: Ownership | None
    totals: list[Tensor | None]
    """The sum of each outgoing gradient, left on its device: finite if the gradient is."""


class Link(NamedTuple):
    maker: Call
    output: int
    user: Call | None
    input: int | None


class BackwardObserver:
    """One outermost backward pass, with the passes that checkpoints nest inside it."""

    def __init__(self, recorder: Recorder, wants: Callable[[Call, bool], bool]) -> None:
        self.flows: dict[Call, ObservedGradients] = {}
        self.executions: list[Execution] = []
        self.unowned: list[str] = []
        self.sums: list[str] = []
        """The engine's own additions under `create_graph`, that were seen to be right."""
        self.running: list[tuple[Node, Ownership | None]] = []
        """The nodes that have begun and not returned. After an error, the last one raised it."""
        self.on_done: Callable[[Call, ObservedGradients], None] | None = None
        """Is told of each call with kept gradients, as soon as all its nodes have run."""
        self._nodes_left: collections.Counter[Call] = collections.Counter()
        self._recorder = recorder
        self._wants = wants
        self._handles: list[RemovableHandle] = []
        self._watched: set[Node] = set()
        self._leaves: dict[Node, None] = {}
        self._began: dict[Node, tuple[int, OpaqueCall | None, bool, str | None]] = {}
        self._waiting: weakref.WeakKeyDictionary[torch.UntypedStorage, collections.Counter[int]]
        self._waiting = weakref.WeakKeyDictionary()
        """By a gradient's memory and offset, how many nodes were sent it and have yet to run."""

    def attach(self, roots: Iterable[Node | None], *, create_graph: bool, partial: bool) -> None:
        for node in ownership.walk(roots):
            if internals.is_accumulator(node):
                self._leaves[node] = None
            if node in self._watched or node in self._leaves or ownership.is_scaffolding(node):
                continue
            self._watched.add(node)
            owner = ownership.owner_of(node)
            if owner is not None:
                self._nodes_left[owner.call] += 1
            manner = (create_graph, partial)
            before = node.register_prehook(functools.partial(self._before, node, owner, manner))
            after = node.register_hook(functools.partial(self._after, node, owner, False))
            self._handles += [before, after]
            if len(hooks := internals.hooks_beside(after)) > 1:
                # What the node sent is kept before the program's hooks can replace it.
                sent = node.register_hook(functools.partial(self._sent, owner))
                hooks[after.id] = functools.partial(self._after, node, owner, True)
                for key in [key for key in hooks if key != sent.id]:
                    hooks[key] = hooks.pop(key)
                self._handles.append(sent)

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def leaves(self) -> list[Tensor]:
        return [internals.accumulated_leaf(node) for node in self._leaves]

    def covers(self, node: Node | None) -> bool:
        return node in self._watched or node in self._leaves

    def shrink_records(self, remains: dict[object, Ownership]) -> None:
        """A graph may live on, as under `total += loss`. Its checked calls then share `remains`."""
        for node in self._watched:
            if (owner := ownership.owner_of(node)) and owner.call.is_released:
                key = (owner.call.signature, owner.call.provenance)
                ownership.reassign(node, remains.setdefault(key, Ownership(owner.call)))

    def mark_unfinished(self) -> None:
        for node in self._watched - {execution.node for execution in self.executions}:
            owner = ownership.owner_of(node)
            if owner is not None and owner.call in self.flows:
                self.flows[owner.call].is_unfinished = True

    def abandon(self) -> None:
        """After an error that is to be passed over: the nodes that did not run count as skipped."""
        self.mark_unfinished()
        done = {execution.node for execution in self.executions}
        for node in self._watched - done:
            if (owner := ownership.owner_of(node)) and owner.call not in self.flows:
                self.flows[owner.call] = ObservedGradients(
                    is_kept=True, nodes=1, is_unfinished=True
                )
        self.running.clear()

    def others_waiting_for(self, gradient: Tensor) -> int | None:
        """How many nodes besides the current one will read it; None if it is no gradient."""
        storage = storage_of(gradient)
        if storage is None or storage not in self._waiting:
            return None
        waiting = self._waiting[storage][int(gradient.storage_offset())]
        return max(waiting - (not internals.is_accumulating()), 0)

    def _count_waiting(self, gradient: Tensor | None, change: int) -> None:
        if gradient is not None and (storage := storage_of(gradient)) is not None:
            waiting = self._waiting.setdefault(storage, collections.Counter())
            offset = int(gradient.storage_offset())
            waiting[offset] = max(waiting[offset] + change, 0)

    def _before(
        self, node: Node, owner: Ownership | None, manner: tuple[bool, bool], incoming: Any
    ) -> None:
        recorder = self._recorder
        with recorder.bookkeeping():
            self.running.append((node, owner))
            thread = recorder.thread
            self._began[node] = (
                internals.next_sequence_number(),
                thread.entered,
                thread.is_recomputing,
                recorder.sites.recomputing.module,
            )
            call = owner.call if owner and not owner.is_derived else None
            # A checkpoint's recomputation is recorded; what any other backward runs is not.
            is_container = call is not None and call.callee.kind is Kind.CHECKPOINT
            thread.is_recomputing = is_container
            recorder.sites.recomputing.module = call.site.module if call and is_container else None
            thread.entered = None if is_container else OpaqueCall(recorder.memory, call, None)
            if owner is not None:
                self._receive(owner, incoming, *manner)

    def _receive(
        self,
        owner: Ownership,
        incoming: _NodeGradients,
        create_graph: bool,
        partial: bool,
    ) -> None:
        call = owner.call
        if call not in self.flows:
            self.flows[call] = ObservedGradients(self._wants(call, create_graph))
            self.flows[call].is_mixed = call.is_entered_midway and not call.callee.is_custom
        flow = self.flows[call]
        if owner.is_derived:
            flow.derived_nodes[owner.order] += 1
            flow.derives_further |= create_graph
            return
        flow.nodes += 1
        flow.creates_graph |= create_graph
        flow.is_partial |= partial
        for position, output in owner.receives.items():
            gradient = incoming[position] if position < len(incoming) else None
            if gradient is not None and flow.is_kept and position in owner.viewed_as:
                gradient = gradient.detach().reshape(owner.viewed_as[position])
            if kept := self._keep(flow, gradient):
                flow.incoming[output] = kept
        if call.callee.is_custom:
            present = [gradient for gradient in incoming if gradient is not None]
            flow.shares_incoming |= any(map(self.others_waiting_for, present))
            self._recorder.before_writing(present, call.callee.name, certain=False)

    def _after(
        self,
        node: Node,
        owner: Ownership | None,
        is_noted: bool,
        outgoing: _NodeGradients,
        incoming: _NodeGradients,
    ) -> None:
        recorder, is_done = self._recorder, False
        with recorder.bookkeeping():
            thread, recomputing = recorder.thread, recorder.sites.recomputing
            began = self._began.pop(node)
            first_node, thread.entered, thread.is_recomputing, recomputing.module = began
            self.running.remove((node, owner))
            self.executions.append(Execution(node, owner, [_total(g) for g in outgoing]))
            for gradient in incoming:
                self._count_waiting(gradient, -1)
            # An accumulator runs at once, and takes a copy of what others still need.
            for gradient, (receiver, _) in zip(outgoing, node.next_functions, strict=False):
                self._count_waiting(
                    gradient, bool(receiver and not internals.is_accumulator(receiver))
                )
            if owner is None:
                is_sum = _passes_sum_on(node, outgoing, incoming)
                (self.sums if is_sum else self.unowned).append(node.name())
                return
            flow = self.flows[owner.call]
            if not is_noted:
                self._sent(owner, outgoing, incoming)
            if flow.derives_further if owner.is_derived else flow.creates_graph:
                ownership.claim_derived(owner, outgoing, first_node)
            self._nodes_left[owner.call] -= 1
            is_done = flow.is_kept and not self._nodes_left[owner.call]
        if is_done and owner is not None and self.on_done is not None:
            self.on_done(owner.call, flow)

    def _sent(self, owner: Ownership | None, outgoing: _NodeGradients, _: object) -> None:
        if owner is None:
            return
        with self._recorder.bookkeeping():
            flow = self.flows[owner.call]
            for edges, sent in (
                (owner.to_inputs, flow.outgoing),
                (owner.to_outputs, flow.internal),
            ):
                for slot, index in edges.items():
                    if kept := self._keep(flow, outgoing[slot]):
                        sent[index].append(kept)

    def links(self) -> Iterator[Link]:
        """Each use of one call's output, by another call or by a node that none owns."""
        for node in self._watched:
            user = ownership.owner_of(node)
            for slot, (following, position) in enumerate(node.next_functions):
                maker = ownership.owner_of(following)
                if maker and position in maker.receives and not (user and user.call is maker.call):
                    call, used_as = (user.call, user.to_inputs.get(slot)) if user else (None, None)
                    yield Link(maker.call, maker.receives[position], call, used_as)

    def _keep(self, flow: ObservedGradients, gradient: Tensor | None) -> Snapshot | None:
        if gradient is None:
            return None
        if not flow.is_kept:
            # The program fills the device all the same, and the records of forward are still there.
            size = gradient.numel() * gradient.element_size() * (gradient.layout == torch.strided)
            self._recorder.memory.note_allocation(gradient.device, size)
            return None
        if internals.is_batched_gradient(gradient):
            flow.is_mixed = True
            return None
        memory, is_ordinary = self._recorder.memory, internals.is_ordinary(gradient)
        snapshot = memory.snapshot(gradient) if is_ordinary else snapshot_inside(memory, gradient)
        if snapshot is None:
            flow.is_lost = True
        else:
            snapshot.pinned = gradient
        return snapshot

    def note_recomputation(self, outputs: Sequence[object]) -> None:
        """A nested backward pass has begun from these tensors."""
        owner = self.running[-1][1] if self.running else None
        if owner is not None and owner.call.callee.kind is Kind.CHECKPOINT:
            tensors = [output for output in outputs if isinstance(output, Tensor)]
            self.flows[owner.call].recomputed = [
                self._recorder.memory.snapshot(tensor)
                if internals.is_ordinary(tensor)
                else Snapshot(tensor.detach(), None)
                for tensor in tensors
            ]


def _passes_sum_on(node: Node, outgoing: _NodeGradients, incoming: _NodeGradients) -> bool:
    """Whether it added gradients, and gave each the very tensor that it got."""
    if node.name() != "AddBackward0" or any(
        g is not None and g is not incoming[0] for g in outgoing
    ):
        return False
    sources = [each for each, _ in node.next_functions if each is not None]
    return any(
        owner.is_derived if (owner := ownership.owner_of(each)) else each.name() == node.name()
        for each in sources
    )


def _total(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.layout != torch.strided or not internals.is_ordinary(gradient):
        return None
    overflows_easily = gradient.dtype is torch.float16
    total = gradient.detach().sum(dtype=torch.float32 if overflows_easily else None)
    return total.abs() if total.is_complex() else total
