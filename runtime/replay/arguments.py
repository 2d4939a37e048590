"""A recorded call's arguments as values that can be changed, and the call that they then make."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradlint.runtime.internals.dtypes import is_inexact
from gradlint.runtime.internals.trees import replace_leaves
from gradlint.runtime.record.call import Call, Input, Slot
from gradlint.runtime.record.memory import Snapshot
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.replay import Replay

Key = int | str
"""An argument's position, or its keyword."""


@dataclass(frozen=True, eq=False)
class Arguments:
    values: Mapping[Key, Any]
    """With a `Slot` for each tensor."""
    tensors: Mapping[int, Tensor]
    """By the index of the call's input. The index after the last adds an input."""
    trained: frozenset[int] = frozenset()
    """The inputs that need a gradient now, and did not in the real call."""

    @classmethod
    def of(cls, call: Call) -> Arguments:
        values: dict[Key, Any] = dict([*enumerate(call.args), *call.kwargs.items()])
        inputs = enumerate(call.inputs)
        return cls(values, {i: item.snapshot.value() for i, item in inputs if item.is_argument})

    def with_values(self, values: Mapping[Key, Any]) -> Arguments:
        return dataclasses.replace(self, values={**self.values, **values})

    def with_tensors(self, tensors: Mapping[int, Tensor]) -> Arguments:
        return dataclasses.replace(self, tensors={**self.tensors, **tensors})

    def with_gradient(self, index: int) -> Arguments:
        return dataclasses.replace(self, trained=self.trained | {index})

    def passed(self) -> set[int]:
        """The tensors that are still among the values."""
        indices: set[int] = set()
        replace_leaves(tuple(self.values.values()), Slot, lambda slot: indices.add(slot.index))
        return indices


def name_of(call: Call, key: Key) -> str:
    return key if isinstance(key, str) else call.callee.name_at(key)


def call_with(call: Call, arguments: Arguments, on_run: Callable[[], float]) -> Call:
    """The same callee, in the same state, on other arguments. Raises what a replay raises."""
    passed, inputs = arguments.passed(), list(call.inputs)
    for index, tensor in arguments.tensors.items():
        if index == len(inputs):
            inputs.append(Input(Snapshot(tensor, None), False, is_leaf=False, is_parameter=False))
        item, is_passed = inputs[index], index in passed
        inputs[index] = dataclasses.replace(
            item,
            snapshot=Snapshot(tensor, None),
            is_argument=is_passed,
            requires_grad=item.requires_grad or index in arguments.trained,
            differentiable=(item.differentiable or index in arguments.trained) and is_passed,
            written=item.written and is_passed,
            is_leaf=False,
        )
    other = dataclasses.replace(
        call,
        args=tuple(value for key, value in arguments.values.items() if isinstance(key, int)),
        kwargs={key: value for key, value in arguments.values.items() if isinstance(key, str)},
        inputs=inputs,
        outputs=[],
        output_positions=[],
    )
    with leaving_no_trace(other):
        results = Replay(other, None, on_run).run().results
    # A call whose graph is cut altogether still has outputs.
    has_graph = any(result.requires_grad for result in results)
    for position, result in enumerate(results):
        is_output = result.requires_grad if has_graph else is_inexact(result)
        if is_output and not any(result is earlier for earlier in results[:position]):
            other.output_positions.append(position)
            other.outputs.append(Snapshot(result.detach(), None))
    return other
