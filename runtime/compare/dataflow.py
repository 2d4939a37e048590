"""Records each value of the forward pass: its inputs, its line, its moments and its gradient's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.runtime import internals
from gradlint.runtime.compare.moments import (
    PendingMoments,
    finish_measuring,
    is_readable,
    rounding_step,
    start_measuring,
)
from gradlint.runtime.compare.places import Places, with_text
from gradlint.runtime.compare.recording import Chunk, Place, Role, Value
from gradlint.runtime.source.definitions import definition_of

_MOST_PLAIN_VALUES = 20_000
"""For each backward pass, of those that need no gradient: preprocessing can make millions."""
_CONSTANTS = frozenset("zeros ones full empty eye arange linspace logspace scalar_tensor".split())
SHAPE_ONLY = ("_like", "new_zeros", "new_ones", "new_full", "new_empty")
"""The endings of the ops that read the shape of their input, and not its values."""
_VALUES = "gradlint_values"
"""In an autograd node's metadata, the values of its outputs."""


class _Known(NamedTuple):
    value: Value
    version: int


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _hands_on_gradient(inputs: Sequence[Value]) -> bool:
    """A gradient that goes through a layer, as in an adversarial step, is an input again."""
    roles = {each.role for each in inputs}
    return Role.GRADIENT in roles and Role.WEIGHT not in roles


class Dataflow:
    def __init__(self, places: Places, *, measures: bool) -> None:
        """`measures` is false in a run whose values will never be looked at."""
        self._places, self._measures = places, measures
        self._numbers = itertools.count()
        self._known: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._weights: dict[int, tuple[Tensor, Value]] = {}
        """By id, for one pass. A weak reference would keep `Module.to` from swapping them."""
        self._last_writes: dict[int | None, Value] = {}
        """By storage, since a write through a view changes its base."""
        self._values: list[Value] = []
        self._pending: list[tuple[Value, PendingMoments]] = []
        self._gradients: list[tuple[int, PendingMoments]] = []
        self._plain_values = 0

    @property
    def leaves(self) -> list[Tensor]:
        """The leaves that need a gradient, and were used since the previous backward pass."""
        return [tensor for tensor, _ in self._weights.values() if tensor.requires_grad]

    def next_number(self) -> int:
        return next(self._numbers)

    def renew_budget(self) -> None:
        self._plain_values = 0

    def has_room_for(self, inputs: Sequence[Tensor]) -> bool:
        is_differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        return is_differentiated or self._plain_values < _MOST_PLAIN_VALUES

    def add_call(
        self,
        op: str,
        inputs: Sequence[Value],
        outputs: Sequence[Tensor],
        *,
        is_random: bool,
        is_write: bool,
    ) -> None:
        is_computed = bool(inputs) or op in _CONSTANTS or op.endswith(SHAPE_ONLY)
        role = Role.RANDOM if is_random else Role.COMPUTED if is_computed else Role.DATA
        if _hands_on_gradient(inputs):
            role = Role.GRADIENT
        place = self._places.current()
        for output in itertools.islice(outputs, _MOST_PLAIN_VALUES):
            if not is_weight(output):
                value = self._add(output, op, role, place, inputs)
                if is_write:
                    self._last_writes[internals.storage_id_of(output)] = value

    def value_of(self, tensor: Tensor) -> Value:
        if is_weight(tensor):
            return self._leaf(tensor)
        known: _Known | None = self._known.get(tensor)
        node, place = tensor.grad_fn, self._places.current
        if node is not None and tensor.output_nr not in internals.metadata_of(node).get(
            _VALUES, ()
        ):
            if known and not internals.function_of(node):
                return self._add(tensor, "a write", Role.COMPUTED, place(), self._writes(tensor))
            return self._unseen_output(tensor, node, known.value if known else None)
        if known is None:
            return self._add(tensor, "an input", Role.DATA, place(), ())
        if known.version != internals.version_of(tensor):
            return self._add(tensor, "a write", Role.COMPUTED, place(), self._writes(tensor))
        return known.value

    def root_of(self, output: Tensor, gradient: Tensor | None) -> Value:
        """A gradient that is passed to `backward` is data, as in the loss `output @ gradient`."""
        if gradient is None or gradient.numel() == 1 or not is_readable(gradient):
            return self.value_of(output)
        inputs = self.value_of(output), self.value_of(gradient)
        loss = (output.detach() * gradient.detach()).sum().requires_grad_()
        role = Role.GRADIENT if _hands_on_gradient(inputs) else Role.COMPUTED
        return self._new_value(loss, "backward", role, self._places.current(), inputs)

    def note_gradient_of(self, tensor: Tensor, gradient: Tensor) -> None:
        """The program has got hold of an activation's gradient, as a pipeline's stages do."""
        self._add(gradient, "grad", Role.GRADIENT, self._places.current(), [self.value_of(tensor)])

    def note_hook(self, tensor: Tensor) -> None:
        self.value_of(tensor).hook = self._places.line()

    def take_chunk(self, indices: dict[int, int]) -> Chunk:
        """`indices` gives the index of each weight, by its id."""
        for key, (_, value) in self._weights.items():
            value.weight = indices.get(key)
        measured = finish_measuring([pending for _, pending in (*self._pending, *self._gradients)])
        for (value, _), moments in zip(self._pending, measured, strict=False):
            value.moments = moments
        numbers = [number for number, _ in self._gradients]
        chunk = Chunk(self._values, dict(zip(numbers, measured[len(self._pending) :], strict=True)))
        self._values, self._pending, self._gradients = [], [], []
        self._last_writes.clear()
        self._weights.clear()
        self.renew_budget()
        return chunk

    def forget_weight(self, tensor: Tensor) -> None:
        self._weights.pop(id(tensor), None)

    def _leaf(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._weights:
            role = Role.WEIGHT if isinstance(tensor, Parameter) else Role.DATA
            known = self._known.get(tensor) if role is Role.DATA else None
            # A detached activation that asks for a gradient again is no new input.
            inputs = [known.value] if known and known.value.is_learned else []
            role = Role.COMPUTED if inputs else role
            value = self._new_value(tensor, "a weight", role, self._places.current(), inputs)
            self._weights[id(tensor)] = (tensor, value)
        return self._weights[id(tensor)][1]

    def _writes(self, tensor: Tensor) -> list[Value]:
        written = self._last_writes.get(internals.storage_id_of(tensor))
        return [self._known[tensor].value, *filter(None, [written])]

    def _unseen_output(self, tensor: Tensor, node: Any, inner: Value | None) -> Value:
        """A value for the output of a custom Function or of TorchScript, whose calls no mode
        sees."""
        function = internals.function_of(node)
        place = inner.place if inner else self._places.current()
        name = function.__name__ if function else node.name()
        value = self._add(tensor, name, Role.COMPUTED, place, self._values_below(node))
        value.inner = inner.number if inner else None
        if definition := function and definition_of(function):
            value.backward = with_text(definition.returned_gradient(None))
        return value

    def _values_below(self, top: Any) -> list[Value]:
        """The nearest recorded values that an autograd node was computed from."""
        values, seen, edges = [], set(), list(top.next_functions)
        while edges:
            node, output = edges.pop(0)
            if node is None or (node, output) in seen:
                continue
            seen.add((node, output))
            if internals.is_accumulator(node):
                values.append(self._leaf(internals.accumulated_leaf(node)))
            elif value := internals.metadata_of(node).get(_VALUES, {}).get(output):
                values.append(value)
            else:
                edges += node.next_functions
        return values

    def _add(
        self, tensor: Tensor, op: str, role: Role, place: Place, inputs: Sequence[Value]
    ) -> Value:
        value = self._new_value(tensor, op, role, place, inputs)
        self._known[tensor] = _Known(value, internals.version_of(tensor))
        if (node := tensor.grad_fn) is not None:
            internals.metadata_of(node).setdefault(_VALUES, {})[tensor.output_nr] = value
            # On the node: a hook on the tensor would run before the program's, and stop pickling.
            if self._measures:
                node.register_prehook(
                    functools.partial(self._note_gradient, value, tensor.output_nr)
                )
        return value

    def _new_value(
        self, tensor: Tensor, op: str, role: Role, place: Place, inputs: Sequence[Value]
    ) -> Value:
        value = Value(
            number=self.next_number(),
            op=op,
            role=role,
            place=place,
            inputs=tuple(each.number for each in inputs),
            rounding=rounding_step(tensor.dtype),
            is_learned=role is Role.WEIGHT
            or any(each.is_learned or each.is_differentiable for each in inputs),
            is_differentiable=tensor.requires_grad,
            is_integral=not (tensor.is_floating_point() or tensor.is_complex()),
        )
        self._values.append(value)
        self._plain_values += not tensor.requires_grad
        if self._measures and role is not Role.GRADIENT and (pending := start_measuring(tensor)):
            self._pending.append((value, pending))
        return value

    def _note_gradient(self, value: Value, output: int, gradients: Sequence[Tensor | None]) -> None:
        gradient = gradients[output]
        with internals.unobserved():
            if gradient is not None and (pending := start_measuring(gradient)):
                self._gradients.append((value.number, pending))
