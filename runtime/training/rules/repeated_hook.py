"""A parameter has more gradient hooks in every backward pass."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from torch import Tensor

from gradlint.runtime.codes import repeated_hook
from gradlint.runtime.internals.tensor_hooks import count_hooks
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, Pass
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_LEAST_COUNTS = 3


class RepeatedHook(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._added_at: dict[int, Line | None] = {}
        """The line that last hooked each leaf, by its id."""
        self._counts: dict[Gradient, list[int]] = collections.defaultdict(list)
        """The numbers of hooks that passes have found, for as long as they have only grown."""

    def saw_op(self, op: Callee, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        if op.short_name == "register_hook" and tensors[0].is_leaf:
            self._added_at[id(tensors[0])] = self.loop.recorder.sites.current().line

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        for gradient in source.leaves if self._added_at else ():
            if (leaf := gradient.leaf()) is not None and id(leaf) in self._added_at:
                counts, now = self._counts[gradient], count_hooks(leaf)
                if counts and now < counts[-1]:
                    counts.clear()
                if now and now not in counts[-1:]:
                    counts.append(now)

    def faults(self) -> Iterator[LoopFault]:
        by_line: dict[Line | None, list[Gradient]] = collections.defaultdict(list)
        for gradient, counts in self._counts.items():
            if len(counts) >= _LEAST_COUNTS and gradient.leaf() is not None:
                by_line[self._added_at[id(gradient.leaf())]].append(gradient)
        for line, gradients in by_line.items():
            counts = self._counts[gradients[0]][:_LEAST_COUNTS]
            yield LoopFault(
                repeated_hook.RULE,
                "this hook is added to {names} again and again: successive backward passes ran "
                f"{', '.join(map(str, counts))} hooks",
                line,
                self.loop.results.steps,
                [each.leaf() for each in gradients],
                evidence={"hooks": counts},
            )
