"""After every step, the program puts back the weights that the step has changed."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.core import ops
from gradlint.runtime.codes import stalled_update
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, OptimiserState
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.samples import Sample, is_readable
from gradlint.runtime.training.updates import Update
from gradlint.runtime.training.wording import LoopFault

_LEAST_TIMES = 2
_LITTLE = 0.02
"""A weight is back if less than this share of a step is left, as after a reversed average."""
_OVERWRITING = frozenset("copy_ data= __setitem__ lerp_ mul_ __imul__".split())
_BOUNDING = ops.CLAMPS | ops.EXTREMES | {"relu"}
_LAYERS = ("linear", "conv", "embedding", "matmul", "addmm", "layer_norm", "batch_norm", "lstm")


@dataclass
class _Weight:
    start: Sample
    stride: float
    """How far the first step moved it."""
    times: int = 0
    """How many steps have found it back at the start."""
    is_stepped: bool = True
    """The weight still holds what the last step made of it, as far as the ops show."""
    written_at: Line | None = None
    rows: tuple[Tensor, ...] = ()
    """The norms of its rows before and after the last step, once it is under suspicion."""

    def is_back_in(self, update: Update) -> bool:
        is_same_size = len(self.start) == len(update.before)
        return is_same_size and math.dist(self.start, update.before) <= _LITTLE * self.stride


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
        if op.bare_name in _BOUNDING:
            # A weight on its bound, such as a Lagrange multiplier, is put back on purpose.
            for tensor in tensors:
                self._suspects.pop(self._key_of(tensor), None)
        elif op.short_name.removeprefix("_foreach_") in _OVERWRITING:
            for tensor in written or tensors[:1]:
                weight = self._suspects.get(self._key_of(tensor))
                if weight is not None and weight.is_stepped and not self._is_stepping:
                    weight.is_stepped = False
                    weight.written_at = self.loop.recorder.sites.current().line
        elif op.bare_name.startswith(_LAYERS):
            # To try a step out and then take it back is how test-time adaptation works.
            read = filter(None, map(self._suspects.get, map(id, tensors)))
            if any(each.is_stepped for each in read):
                self._suspects = {k: w for k, w in self._suspects.items() if not w.is_stepped}

    @property
    def _is_stepping(self) -> bool:
        return any(state.is_stepping for state in self._states)

    def _key_of(self, tensor: Tensor) -> int:
        """The id of the parameter that a tensor is the `.data` of, or else its own."""
        provenances = self.loop.provenances
        bit = provenances.parameter_behind(tensor).bit_length() - 1
        return id(provenances.parameters.get(bit, tensor))

    def before_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        """A sample may miss the few rows that are left to train, as for a new token's embedding."""
        for leaf in state.tensors if self._suspects else ():
            weight = self._suspects.get(id(leaf))
            if weight and (weight.times or not weight.is_stepped) and is_readable(leaf):
                now = _row_norms(leaf)
                if len(weight.rows) == 2:
                    start, stepped = weight.rows
                    if now.dist(start, math.inf) > _LITTLE * stepped.dist(start, math.inf):
                        del self._suspects[id(leaf)]
                weight.rows = (now,)

    def after_update(self, state: OptimiserState | None, updates: Sequence[Update]) -> None:
        if state is None:
            return
        self._states.add(state)
        for update in (each for each in updates if each.has_moved):
            key = id(update.leaf)
            if key not in self._seen:
                self._seen.add(key)
                self._suspects[key] = _Weight(update.before, math.dist(update.before, update.after))
            elif (weight := self._suspects.get(key)) and weight.is_back_in(update):
                weight.start, weight.times, weight.is_stepped = (
                    update.before,
                    weight.times + 1,
                    True,
                )
                weight.rows += (_row_norms(update.leaf),)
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


def _row_norms(weight: Tensor) -> Tensor:
    rows = weight.detach().reshape(len(weight) if weight.dim() else 1, -1)
    wide = torch.promote_types(rows.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=wide)
    return norms
