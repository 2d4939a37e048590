"""After every step, the program puts back the weights that the step has changed."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from gradlint.runtime.codes import stalled_update
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import OptimiserState
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.samples import Sample
from gradlint.runtime.training.updates import Update
from gradlint.runtime.training.wording import LoopFault

_LEAST_TIMES = 2
_COPYING = frozenset({"copy_", "_foreach_copy_", "data=", "__setitem__"})
_LAYERS = ("linear", "conv", "embedding", "matmul", "addmm", "layer_norm", "batch_norm", "lstm")


@dataclass
class _Weight:
    start: Sample
    times: int = 0
    """How many steps have found it back at the start."""
    is_stepped: bool = True
    """It still holds what the last step made of it, as far as the ops show."""
    written_at: Line | None = None


class Restored(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._suspects: dict[int, _Weight] = {}
        """By id, the weights that every step so far has found at one value."""
        self._seen: set[int] = set()
        self._states: set[OptimiserState] = set()

    def saw_op(self, op: Callee, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        if not self._suspects:
            return
        if op.short_name in _COPYING:
            provenances = self.loop.provenances
            for tensor in written or tensors[:1]:
                owner = provenances.parameters.get(
                    provenances.parameter_behind(tensor).bit_length() - 1
                )
                weight = self._suspects.get(id(tensor if owner is None else owner))
                if weight is not None and weight.is_stepped:
                    weight.is_stepped = False
                    weight.written_at = self.loop.recorder.sites.current().line
        elif op.bare_name.startswith(_LAYERS):
            # To try a step out and then take it back is how test-time adaptation works.
            read = filter(None, map(self._suspects.get, map(id, tensors)))
            if any(each.is_stepped for each in read):
                self._suspects = {k: w for k, w in self._suspects.items() if not w.is_stepped}

    def after_update(self, state: OptimiserState | None, updates: Sequence[Update]) -> None:
        if state is None:
            return
        self._states.add(state)
        for update in (each for each in updates if each.has_moved):
            key = id(update.leaf)
            if key not in self._seen:
                self._seen.add(key)
                self._suspects[key] = _Weight(update.before)
            elif (weight := self._suspects.get(key)) and weight.start == update.before:
                weight.times, weight.is_stepped = weight.times + 1, True
            else:
                self._suspects.pop(key, None)

    def faults(self) -> Iterator[LoopFault]:
        for state in self._states if self._suspects else ():
            by_line: dict[Line | None, list[Tensor]] = collections.defaultdict(list)
            for leaf in state.tensors:
                if (weight := self._suspects.get(id(leaf))) and weight.times >= _LEAST_TIMES:
                    by_line[weight.written_at].append(leaf)
            for line, leaves in by_line.items():
                yield LoopFault(
                    stalled_update.RULE,
                    "every step changes {names}, and then they are set back to their old values",
                    line or state.stepped_at,
                    state.steps,
                    leaves,
                    [(state.stepped_at, "the step")],
                    help="restore weights before the step, or copy from the updated ones",
                    is_open=True,
                )
