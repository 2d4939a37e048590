"""Follows a value from the place where it leaves the graph to the places where it comes back.

Provenance tells that a cut lies between a parameter and the loss. A detour tells which value was
cut, what was computed from it, and which recorded calls took the result as a constant.
"""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.core import ops
from gradlint.runtime import internals
from gradlint.runtime.record import ownership
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.linear_forms import linear_terms
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.record.provenance import Cut, How
from gradlint.runtime.sites import Line

Value = Hashable
"""Names a tensor: a recorded call with one of its outputs, a leaf's id, or an object of its own."""

_KEPT_FOR_EACH_CUT = 4
_MOST_ANCESTORS = 12
_MOST_STEPS = 256
_MOST_TERMS = 8
_MOST_ENTRIES = 64
_PASSES_KEPT = 4
_NOT_SMOOTH = ops.STEPS | frozenset(
    """max min amax amin aminmax median kthvalue quantile topk sort mode bernoulli poisson histc
    floor_divide floordiv heaviside fake_quantize_per_tensor_affine
    fake_quantize_per_channel_affine""".split()
)
_ARITHMETIC = frozenset("add radd iadd sub rsub isub mul rmul imul div truediv itruediv".split())
_MEASURED = (How.DATA, How.REWRAP, How.NO_GRAD)


class Trait(enum.Flag):
    NONE = 0
    STEPPED = enum.auto()
    """The value was rounded, or picked as an extreme: a mask, a code or a stabilising scale."""
    STATE = enum.auto()
    """The value was mixed with what earlier steps left, as a running statistic is."""
    UNRECORDED = enum.auto()
    """A part of its way cannot be replayed."""


@dataclass(frozen=True)
class Step:
    call: Call
    inputs: Mapping[int, Value]
    outputs: Sequence[Value]


@dataclass(frozen=True, eq=False)
class Trail:
    """The history of one tensor outside the graph."""

    value: Value
    detours: frozenset[Detour]
    terms: Mapping[Value, float] = field(default_factory=dict)
    """The values in the graph that it holds as plain summands, with their factors."""
    traits: Trait = Trait.NONE
    weight: int | None = None
    """The address of the weight of the first layer that it went through."""
    returned_at: Line | None = None
    """The line that first used it as a tensor again, after it had left torch."""


@dataclass(frozen=True)
class Entry:
    """A recorded call takes a value that was cut."""

    call: Call
    index: int | None
    """Among the call's inputs; None for a Python number."""
    trail: Trail


@dataclass(eq=False)
class Detour:
    """All that follows from one cut of one tensor."""

    cut: Cut
    source: Value
    parameters: int
    """The mask of those that the source depends on."""
    ancestry: list[Step]
    """The last few calls that led to the source, latest first."""
    steps: list[Step] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    number: float | None = None
    """What `item` returned."""
    traits: Trait = Trait.NONE
    age: int = 0
    is_open: bool = True

    def close(self) -> None:
        """Lets go of the recorded tensors."""
        self.ancestry, self.steps, self.entries, self.is_open = [], [], [], False


def value_at(node: Node | None, position: int) -> Value | None:
    if node is not None and internals.is_accumulator(node):
        return id(internals.accumulated_leaf(node))
    owner = ownership.owner_of(node)
    return (owner.call, owner.receives[position]) if owner and position in owner.receives else None


def inputs_at(node: Node) -> dict[int, Value]:
    """The inputs of the node's call that this node sends a gradient to."""
    owner, edges = ownership.owner_of(node), node.next_functions
    slots = owner.to_inputs.items() if owner else ()
    return {index: value for slot, index in slots if (value := value_at(*edges[slot])) is not None}


def _value_of(tensor: Tensor) -> Value | None:
    return id(tensor) if tensor.grad_fn is None else value_at(tensor.grad_fn, tensor.output_nr)


def _ancestry_of(tensor: Tensor) -> list[Step]:
    inputs: dict[Call, dict[int, Value]] = {}
    seen, pending = set(), collections.deque([tensor.grad_fn])
    while pending:
        node = pending.popleft()
        owner = ownership.owner_of(node)
        if node is None or owner is None or owner.call.is_released or node in seen:
            continue
        if owner.call in inputs or len(inputs) < _MOST_ANCESTORS:
            seen.add(node)
            inputs.setdefault(owner.call, {}).update(inputs_at(node))
            pending += [following for following, _ in node.next_functions]
    return [
        Step(call, inputs[call], [(call, index) for index in range(len(call.outputs))])
        for call in sorted(inputs, key=lambda call: -call.number)
    ]


class Detours:
    def __init__(self) -> None:
        self._by_cut: dict[Cut, dict[Value, Detour]] = {}
        self._trails: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._escaped: list[Detour] = []
        self.needed: set[Call] = set()
        """The calls whose tensors must last until the end of their backward pass."""

    def __iter__(self) -> Iterator[Detour]:
        return iter([each for by_source in self._by_cut.values() for each in by_source.values()])

    def end_pass(self, calls: Mapping[Call, object]) -> None:
        """Closes the detours of the graph that this backward has used up, and the old ones."""
        for detour in self:
            detour.age += 1
            own = [e.call for e in detour.entries] + [step.call for step in detour.ancestry]
            is_used_up = any(call in calls for call in own)
            if is_used_up or detour.age >= _PASSES_KEPT:
                self._by_cut[detour.cut].pop(detour.source).close()
        self._escaped = [each for each in self._escaped if each.is_open]
        self.needed.clear()

    def trail_of(self, tensor: Tensor) -> Trail | None:
        trail: Trail | None = self._trails.get(tensor) if self._trails else None
        return trail if trail and any(each.is_open for each in trail.detours) else None

    def begin(self, cut: Cut, tensor: Tensor, parameters: int) -> Trail | None:
        """The tensor is in the graph, and its values are being taken out of it."""
        if (source := _value_of(tensor)) is None:
            return None
        known = self._by_cut.get(cut, {}).get(source)
        detour = known or self._keep(Detour(cut, source, parameters, _ancestry_of(tensor)))
        maker = detour.ancestry[0].call.callee.bare_name if detour.ancestry else ""
        traits = Trait.STEPPED if maker in _NOT_SMOOTH else Trait.NONE
        return Trail(source, frozenset([detour]), {source: 1.0}, traits)

    def _keep(self, detour: Detour) -> Detour:
        by_source = self._by_cut.setdefault(detour.cut, {})
        if len(by_source) >= _KEPT_FOR_EACH_CUT:
            by_source.pop(next(iter(by_source))).close()
        return by_source.setdefault(detour.source, detour)

    def escape(self, cut: Cut, trail: Trail, result: object) -> None:
        """The value leaves torch. Only the source code can tell which tensor brings it back."""
        for detour in (each for each in trail.detours if each.is_open):
            if detour.cut is not cut and detour.cut.how in (How.DETACH, How.DATA):
                detour = self._keep(Detour(cut, detour.source, detour.parameters, detour.ancestry))
            if detour.cut is cut and detour.ancestry:
                detour.traits = trail.traits | Trait.UNRECORDED
                detour.number = result if isinstance(result, float) else None
                others = (each for each in self._escaped if each.is_open and each is not detour)
                self._escaped = [*others, detour]

    @property
    def awaits_return(self) -> bool:
        return bool(self._escaped)

    def note_return(self, tensor: Tensor, line: Line | None) -> None:
        """The tensor was made from an array or from numbers, perhaps from one that escaped."""
        detours = frozenset(each for each in self._escaped if not each.traits & Trait.STEPPED)
        self._trails[tensor] = Trail(object(), detours, traits=Trait.UNRECORDED, returned_at=line)

    def is_from_array(self, tensor: Tensor) -> bool:
        """Whether `from_numpy`, which no mode is shown, may just have made it."""
        if tensor.requires_grad or not tensor.is_floating_point() or self.trail_of(tensor):
            return False
        storage = storage_of(tensor)
        return storage is not None and not storage.resizable() and not isinstance(tensor, Parameter)

    def enter(self, call: Call, tensors: Sequence[Tensor]) -> None:
        """`tensors` are the inputs of a call that has added to the graph."""
        for index, tensor in enumerate(tensors if self._trails else ()):
            if tensor.grad_fn is None and (trail := self.trail_of(tensor)):
                self._note_entry(Entry(call, index, trail))
        numbers = [each for each in call.args if isinstance(each, float)]
        for detour in self._escaped if numbers and call.callee.bare_name in _ARITHMETIC else ():
            if detour.number and math.isclose(detour.number, numbers[0], rel_tol=1e-4):
                trail = Trail(object(), frozenset([detour]), traits=detour.traits)
                self._note_entry(Entry(call, None, trail))

    def _note_entry(self, entry: Entry) -> None:
        for detour in entry.trail.detours:
            if detour.is_open and len(detour.entries) < _MOST_ENTRIES:
                detour.entries.append(entry)
                self.needed |= {entry.call, *(each.call for each in detour.ancestry)}

    def wants_record(self, tensors: Sequence[Tensor]) -> bool:
        """Whether an op outside the graph must be recorded, to measure what a cut costs."""
        if not torch.is_grad_enabled() and any(each.grad_fn is not None for each in tensors):
            return True
        trails = filter(None, map(self.trail_of, tensors)) if self._trails else ()
        return any(_is_measured(detour) for trail in trails for detour in trail.detours)

    def extend(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        trails: Mapping[int, Trail],
        results: Sequence[Tensor],
        traits: Trait,
        record: tuple[Call, Sequence[Tensor]] | None,
    ) -> None:
        """An op outside the graph has made `results`. `trails` are its inputs', by their ids."""
        detours = frozenset(d for trail in trails.values() for d in trail.detours if d.is_open)
        for trail in trails.values():
            traits |= trail.traits
        if name in _NOT_SMOOTH:
            traits |= Trait.STEPPED
        values = [object() for _ in results]
        if name in ("data", "detach", "tensor") and len(trails) == 1:
            values = [trail.value for trail in trails.values()]
        elif record is None or not all(map(_is_measured, detours)):
            traits |= Trait.UNRECORDED
        if record is not None:
            call, tensors = record
            inputs = {i: trails[id(t)].value for i, t in enumerate(tensors) if id(t) in trails}
            for detour in filter(_is_measured, detours):
                detour.steps.append(Step(call, inputs, values))
        terms: dict[Value, float] = collections.defaultdict(float)
        for operand, factor in linear_terms(name, args, kwargs) or ():
            for value, inner in trails[id(operand)].terms.items() if id(operand) in trails else ():
                terms[value] += factor * inner
        weights = [trail.weight for trail in trails.values()]
        weights += [each.data_ptr() for each in args if _is_weight(name, each, trails)]
        weight = next(filter(None, weights), None)
        line = next(filter(None, (trail.returned_at for trail in trails.values())), None)
        terms = dict(terms) if len(terms) <= _MOST_TERMS else {}
        for result, value in zip(results, values, strict=False):
            self._trails[result] = Trail(value, detours, terms, traits, weight, line)


def _is_measured(detour: Detour) -> bool:
    has_room = bool(detour.ancestry) and len(detour.steps) < _MOST_STEPS
    return has_room and detour.cut.how in _MEASURED


def _is_weight(name: str, operand: object, trails: Mapping[int, Trail]) -> bool:
    if not isinstance(operand, Tensor) or id(operand) in trails or storage_of(operand) is None:
        return False
    return operand.dim() > 1 and (isinstance(operand, Parameter) or name.startswith("conv"))
