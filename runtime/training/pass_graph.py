"""The calls of one backward pass, as a graph that can be walked in both directions."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.detours import Value, inputs_at


class PassGraph:
    def __init__(self, watch: BackwardObserver) -> None:
        self.flows = watch.flows
        self.leaves = {id(leaf): leaf for leaf in watch.leaves()}
        self.inputs: dict[Call, dict[int, Value]] = collections.defaultdict(dict)
        self.users: dict[Call, list[Call]] = collections.defaultdict(list)
        for execution in watch.executions:
            if execution.owner is not None and not execution.owner.is_derived:
                self.inputs[execution.owner.call] |= inputs_at(execution.node)
        for call, values in self.inputs.items():
            for maker in filter(None, map(maker_of, values.values())):
                self.users[maker].append(call)

    def from_on(self, calls: Iterable[Call]) -> set[Call]:
        """The given calls, and all that lie between them and the loss."""
        found = set(calls)
        pending = list(found)
        while pending:
            new = set(self.users[pending.pop()]) - found
            found |= new
            pending += new
        return found


def maker_of(value: Value | None) -> Call | None:
    """None for a leaf."""
    return value[0] if isinstance(value, tuple) else None
