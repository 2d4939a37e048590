"""A gradient is cleared, or left lying, before any step has read it."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from gradlint.runtime.codes import lost_gradient
from gradlint.runtime.source import staging
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import Gradient, OptimiserState, Pass
from gradlint.runtime.training.rule import LoopRule
from gradlint.runtime.training.wording import LoopFault

_LEAST_PASSES = 3
_NEARLY_ALL = 0.75
"""Passes that are lost in a smaller share of the steps are spikes, or the rest of an epoch."""


class Lost(LoopRule):
    def __init__(self, loop: LoopContext) -> None:
        super().__init__(loop)
        self._handmade: set[OptimiserState] = set()
        """The optimisers that apply gradients which the program has put there itself."""
        self._before_idle: dict[OptimiserState, list[Pass]] = collections.defaultdict(list)
        """The first few passes that came just before a step which found no gradient."""

    def before_step(self, state: OptimiserState, gradients: Sequence[Gradient]) -> None:
        if not (gradients or state.found_nothing):
            self._handmade.add(state)
        elif (
            not gradients and self.history.passes and len(self._before_idle[state]) < _LEAST_PASSES
        ):
            self._before_idle[state].append(self.history.passes[-1])

    def faults(self) -> Iterator[LoopFault]:
        history = self.history
        by_loss: dict[object, list[Pass]] = collections.defaultdict(list)
        for each in history.passes:
            by_loss[each.loss].append(each)
        idle = [each for each in history.optimisers.values() if 1 < each.steps == each.idle_steps]
        starving = {gradient for each in idle for gradient in history.held_by(each)}
        for passes in by_loss.values():
            # Whatever else the program does with them, a step that never finds any is at fault.
            is_starving = not starving.isdisjoint(passes[0].leaves)
            unread = [p for p in passes if not p.appliers and (is_starving or not p.is_used)]
            if len(unread) > 1 and (fault := self._of_loss(passes, unread)):
                yield fault
        if not history.passes:
            yield from self._of_idle_steps()
        yield from self._of_unreached_optimisers()

    @property
    def wants_more_steps(self) -> bool:
        history = self.history
        waiting = {
            g for s in history.optimisers.values() if not s.steps for g in history.held_by(s)
        }
        unread = (each for each in history.passes if not (each.appliers or each.is_used))
        return any(not each.holders and not waiting.isdisjoint(each.leaves) for each in unread)

    def _of_loss(self, passes: list[Pass], unread: list[Pass]) -> LoopFault | None:
        history, first = self.history, unread[0]
        reached = set(first.leaves)
        held = {s: reached.intersection(history.held_by(s)) for s in history.optimisers.values()}
        holders = sorted((s for s in held if held[s]), key=lambda state: state.steps)
        # Hooks may be making the gradients that count, as per-sample clipping does.
        if not holders or (history.has_hooks and holders[0] in self._handmade):
            return None
        state, lost = holders[0], [each for each in unread if not each.holders]
        leaves = [gradient.leaf() for gradient in first.leaves if gradient in held[state]]
        may_have_purpose = history.has_hooks or not all(g.is_parameter for g in first.leaves)
        if not state.steps:
            if len(unread) < _LEAST_PASSES:
                return None
            return LoopFault(
                lost_gradient.RULE,
                f"{{names}} got gradients in {len(unread)} backward passes, and their optimiser "
                "never stepped",
                first.line,
                first.number,
                leaves,
                [(state.built_at, "the optimiser is built here")],
                help="call the optimiser's `step` after backward",
                is_note=history.has_hooks,
                # Gradients that are still there may belong to a long accumulation.
                is_open=len(lost) < _LEAST_PASSES or self._may_step_later(),
            )
        # Once may be a warm-up, or a step that was skipped on purpose.
        if len({each.window for each in lost}) < 2:
            return None
        applied = {each.window for each in passes if each.appliers}
        spoilt = applied & {each.window for each in lost}
        is_micro_batch = len(spoilt) > 1 and len(spoilt) >= _NEARLY_ALL * len(applied)
        may_have_purpose |= bool(applied) or first.is_measured
        is_idle = state.idle_steps > 1
        what = f"the gradients of {{names}} from backward pass {lost[0].number} are cleared"
        ending = ", so each step gets only a part of its batches" * is_micro_batch
        ending = ending or ", so the step finds none" * is_idle
        return LoopFault(
            lost_gradient.RULE,
            f"{what} before any step has read them{ending}",
            lost[0].cleared_at or first.line,
            lost[0].number,
            leaves,
            [(first.line, "this backward makes them"), (state.stepped_at, "the step")],
            {"passes_lost": len(lost), "passes": len(passes)},
            is_note=may_have_purpose and not (is_micro_batch or is_idle),
        )

    def _may_step_later(self) -> bool:
        """Whether another optimiser trains, and a step under a condition has yet to run."""
        stepped = [each.stepped_at for each in self.history.optimisers.values() if each.stepped_at]
        ran = {(line.path, line.number) for line in stepped}
        calls = staging.calls_to({"step"}, {*stepped, *self.history.backward_lines})
        return bool(ran) and any(
            (line.path, line.number) not in ran and staging.conditions_of(line) for line in calls
        )

    def _of_unreached_optimisers(self) -> Iterator[LoopFault]:
        """A loss reaches none of the parameters that step after it, and trains no others."""
        for state, passes in self._before_idle.items():
            wasted = {each for each in passes if not (each.appliers or each.is_used)}
            trainable = [each for each in state.tensors if each.requires_grad]
            is_unreached = not (self.history.held_by(state) or state in self._handmade)
            # With a single optimiser, GL604 names the parameters that the loss does reach.
            if len(wasted) > 1 and trainable and is_unreached and len(self.history.optimisers) > 1:
                yield LoopFault(
                    lost_gradient.RULE,
                    "this step finds no gradient for {names}: the loss before it reaches only "
                    "other parameters, and no step applies it",
                    state.stepped_at,
                    1,
                    trainable,
                    [(passes[0].line, "the backward of that loss")],
                    help="compute the loss from the model that this optimiser holds",
                    is_open=staging.has_other_backward(self.history.backward_lines),
                )

    def _of_idle_steps(self) -> Iterator[LoopFault]:
        states = list(self.history.optimisers.values())
        if states and all(each.idle_steps == each.steps for each in states):
            for state in (each for each in states if each.steps > 1):
                yield LoopFault(
                    lost_gradient.RULE,
                    f"{state.steps} steps found no gradient for {{names}}: no backward ran",
                    state.stepped_at,
                    1,
                    state.tensors,
                    help="call `backward` on the loss before the step",
                )
