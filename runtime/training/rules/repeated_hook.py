"""A parameter or a module has more gradient hooks in every backward pass."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.nn import Module

from gradlint.runtime.codes import repeated_hook
from gradlint.runtime.internals.tensor_hooks import count_hooks
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.sites import Line
from gradlint.runtime.source import staging
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, Pass
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_LEAST_COUNTS = 3
_ON_TENSORS = frozenset({"register_hook", "register_post_accumulate_grad_hook"})
_ON_MODULES = frozenset({"register_full_backward_hook", "register_full_backward_pre_hook"})


class RepeatedHook(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._added_at: dict[int, Line | None] = {}
        """The line that last hooked each leaf, by its id."""
        self._counts: dict[Gradient, list[int]] = collections.defaultdict(list)
        """The numbers of hooks that passes have found, for as long as they have only grown."""
        self._in_modules = weakref.WeakKeyDictionary[Module, list[int]]()
        """The same for modules."""

    def saw_op(self, op: Callee, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        if op.short_name in _ON_TENSORS and tensors[0].is_leaf:
            self._added_at[id(tensors[0])] = self.loop.recorder.sites.current().line

    def after_pass(self, source: Pass, watch: BackwardObserver) -> None:
        for gradient in source.leaves if self._added_at else ():
            if (leaf := gradient.leaf()) is not None and id(leaf) in self._added_at:
                _extend(self._counts[gradient], count_hooks(leaf))
        for model in self.loop.recorder.sites.models if self.history.has_hooks else ():
            for module in model.modules():
                if (now := count_hooks(module)) or module in self._in_modules:
                    _extend(self._in_modules.setdefault(module, []), now)

    def faults(self) -> Iterator[LoopFault]:
        by_line: dict[Line | None, list[Gradient]] = collections.defaultdict(list)
        for gradient, counts in self._counts.items():
            if len(counts) >= _LEAST_COUNTS and gradient.leaf() is not None:
                by_line[self._added_at[id(gradient.leaf())]].append(gradient)
        for line, gradients in by_line.items():
            leaves = [each.leaf() for each in gradients]
            yield self._fault("{names}", line, self._counts[gradients[0]], leaves)
        for module, counts in self._in_modules.items():
            if len(counts) >= _LEAST_COUNTS:
                # No torch function runs when a module is hooked, so the source has to tell where.
                calls = set(staging.calls_to(_ON_MODULES, self.history.backward_lines))
                line = calls.pop() if len(calls) == 1 else self.history.passes[-1].line
                yield self._fault(f"a `{type(module).__name__}`", line, counts, ())

    def _fault(
        self, owner: str, line: Line | None, counts: list[int], leaves: Sequence[Tensor | None]
    ) -> LoopFault:
        counts = counts[:_LEAST_COUNTS]
        message = (
            f"a hook is added to {owner} again and again: successive backward passes ran "
            f"{', '.join(map(str, counts))} hooks"
        )
        step = self.loop.results.steps
        return LoopFault(
            repeated_hook.RULE, message, line, step, leaves, evidence={"hooks": counts}
        )


def _extend(counts: list[int], now: int) -> None:
    """Keeps `counts` a rising series that ends in `now`."""
    if counts and now < counts[-1]:
        counts.clear()
    if now and now not in counts[-1:]:
        counts.append(now)
