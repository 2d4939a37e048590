"""Keeps the history of the gradients as the program runs, and tells the rules."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from gradlint.runtime import internals
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.record.stack import user_lines
from gradlint.runtime.sites import Line
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import (
    Clip,
    Gradient,
    OptimiserState,
    Pass,
    grad_of,
)
from gradlint.runtime.training.norms import Norms, norms_of
from gradlint.runtime.training.reductions import Terms
from gradlint.runtime.training.rule import LoopRule, all_loop_rules
from gradlint.runtime.training.samples import read_samples
from gradlint.runtime.training.sizes import Sizes
from gradlint.runtime.training.updates import HandMeter, StepMeter
from gradlint.runtime.training.wording import LoopFault

_ALIASING = frozenset("data detach detach_ view reshape flatten requires_grad_ contiguous".split())
_LOOKING = frozenset(
    "norm vector_norm linalg_vector_norm _foreach_norm isfinite isnan isinf".split()
)
_HOOKS = frozenset({"register_hook", "retain_grad", "BackwardHookFunction"})
_CLEARING = frozenset({"zero_", "_foreach_zero_"})
_NO_BOUND = 1e6
"""Clipping to a larger bound only measures the norm."""


class _Activity(threading.local):
    is_inside_torch = False
    """In a step or a clipping, whose reads are not the program's own."""


class GradientTracker:
    def __init__(self, loop: LoopContext) -> None:
        self.history, self.name_of = loop.history, loop.name_of
        self._sites, self._provenances = loop.recorder.sites, loop.provenances
        self.sizes = Sizes(lambda: loop.results.graph, self._sites, self.history)
        self.thread = _Activity()
        self.rules = [rule(loop) for rule in all_loop_rules()]
        self.is_loss_scaled = False
        """A `GradScaler` has scaled a loss since the last backward pass."""
        self._op_rules = [each for each in self.rules if type(each).saw_op is not LoopRule.saw_op]
        self._hand_meter = HandMeter(self.history)
        self._step_meters: dict[OptimiserState, StepMeter] = {}
        self._stepping: dict[OptimiserState, list[Gradient]] = {}
        """The optimisers that are inside a step, with what each has applied in it."""
        self._stepped_in_pass: set[OptimiserState] = set()
        self._in_memory: weakref.WeakKeyDictionary[
            torch.UntypedStorage, dict[int, tuple[Gradient, Pass]]
        ]
        self._in_memory = weakref.WeakKeyDictionary()

    @property
    def is_stepping(self) -> bool:
        return bool(self._stepping)

    def faults(self) -> list[LoopFault]:
        return [fault for rule in self.rules for fault in rule.faults()]

    def state_of(self, optimiser: Optimizer) -> OptimiserState:
        return self.history.optimisers.setdefault(optimiser, OptimiserState(weakref.ref(optimiser)))

    def saw_op(self, op: Callee, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        name = op.short_name
        self.history.has_hooks |= name in _HOOKS
        if name == "copy_" and written and isinstance(written[0], Parameter):
            self.history.loaded.add(id(written[0]))
        for rule in self._op_rules:
            rule.saw_op(op, tensors, written)
        if not self._in_memory or name in _ALIASING:
            return
        for tensor in tensors:
            if (entry := self._entry_of(tensor)) is None:
                continue
            gradient, source = entry
            if name in _CLEARING:
                gradient.clear(self._sites.current().line)
            elif name in _LOOKING:
                source.is_measured |= not self.thread.is_inside_torch
            elif not self.thread.is_inside_torch:
                is_scaler = name.startswith("_amp_")
                gradient.is_used |= not is_scaler
                gradient.is_unscaled |= is_scaler
                if not is_scaler and self.history.used_at is None:
                    self.history.used_at = self._sites.current().line
                for each in (source, *gradient.passes):
                    each.is_used = True
                # What the program makes of a gradient after its step is meant to be kept.
                if gradient.is_spent and any(tensor is each for each in written):
                    gradient.applied.clear()
                    del gradient.passes[:-1]

    def saw_assignment(self, leaf: Tensor, value: object) -> None:
        """The program has assigned to `leaf.grad`."""
        if isinstance(value, Tensor) and (entry := self._entry_of(value)):
            entry[0].is_used = entry[1].is_used = True
        if (gradient := self.history.find(leaf)) is not None and gradient.passes:
            gradient.clear(self._sites.current().line)

    def _entry_of(self, tensor: Tensor) -> tuple[Gradient, Pass] | None:
        storage = None if tensor.requires_grad and tensor.is_leaf else storage_of(tensor)
        entries = None if storage is None else self._in_memory.get(storage)
        return entries.get(int(tensor.storage_offset())) if entries else None

    def before_clipping(
        self, tensors: list[Tensor], bound: float, line: Line | None, *, is_iterator: bool
    ) -> Clip:
        gradients = [g for g in map(self.history.find, tensors) if g is not None and g.passes]
        before = Norms([*map(grad_of, gradients)] if bound < _NO_BOUND else [])
        return Clip(line, bound, tensors, is_iterator, gradients, before, before)

    def after_clipping(self, clip: Clip) -> None:
        # A gradient that is clipped after its step is still that gradient.
        kept = [each for each in clip.gradients if each.norm_after_step]
        for gradient, norm in zip(kept, norms_of([*map(grad_of, kept)]), strict=True):
            gradient.norm_after_step = norm
        if not clip.bound < _NO_BOUND:
            return
        if not all(each.is_spent for each in clip.gradients):
            clip.after = Norms([*map(grad_of, clip.gradients)])
            for gradient in clip.gradients:
                gradient.clip = clip
        for rule in self.rules:
            rule.after_clipping(clip)
        clip.tensors = []

    def before_pass(self) -> None:
        self._note_unseen_changes(self.history.gradients.values())
        updates = self._hand_meter.before_pass()
        for rule in self.rules:
            if updates:
                rule.after_update(None, updates)
            rule.before_pass()

    def _note_unseen_changes(self, gradients: Iterable[Gradient]) -> None:
        """Native code, compiled code and flat buffers clear gradients past the recorder."""
        holding = [each for each in gradients if each.passes]
        kept = [each for each in holding if each.is_spent]
        norms = dict(zip(kept, norms_of([*map(grad_of, kept)]), strict=True))
        for gradient in holding:
            now, then = norms.get(gradient), gradient.norm_after_step
            has_changed = now is not None and then is not None and now != then
            if grad_of(gradient) is None or has_changed:
                gradient.clear(None)

    def after_pass(self, watch: BackwardObserver, number: int, loss: object, terms: Terms) -> None:
        history, line = self.history, self._sites.current().line
        source = Pass(number, line, loss, history.steps, terms, user_lines(), self.is_loss_scaled)
        self.is_loss_scaled, history.used_at = False, None
        leaves = [leaf for leaf in watch.leaves() if leaf.is_leaf and leaf.grad is not None]
        new: list[Tensor] = [
            leaf for leaf in leaves if isinstance(leaf, Parameter) and not history.find(leaf)
        ]
        for leaf, norm in zip(new, norms_of(new), strict=True):
            history.of(leaf).first_weight = norm
        for leaf in leaves:
            gradient = history.of(leaf)
            gradient.add(source)
            if leaf.grad is not None and (storage := storage_of(leaf.grad)) is not None:
                offset = int(leaf.grad.storage_offset())
                self._in_memory.setdefault(storage, {})[offset] = (gradient, source)
            else:
                source.is_used = gradient.is_opaque = True
        # Hooks may have taken every gradient already.
        source.is_used |= not leaves or bool(self._stepped_in_pass)
        history.passes.append(source)
        self._hand_meter.after_pass(source.leaves)
        for rule in self.rules:
            rule.after_pass(source, watch)
        self._stepped_in_pass.clear()
        for state in self._stepping:
            # By a closure. Another thread's step has nothing to do with this pass.
            if state.thread == threading.get_ident():
                self._apply(state)
        history.forget(
            lambda leaf: not isinstance(leaf, Parameter) or not self._provenances.bit_of(leaf)
        )

    def before_step(self, optimiser: Optimizer, *, has_closure: bool) -> None:
        state = self.state_of(optimiser)
        state.stepped_at, self._stepping[state] = self._sites.current().line, []
        state.thread, state.has_closure = threading.get_ident(), has_closure
        state.is_stepping, state.versions = True, [*map(internals.version_of, state.tensors)]
        self.sizes.before_step(state)
        if internals.in_backward():
            self._stepped_in_pass.add(state)
        else:
            self._step_meters[state] = StepMeter(state)
            if not has_closure:
                self._apply(state)
        self.thread.is_inside_torch = not has_closure

    def _apply(self, state: OptimiserState) -> None:
        held = self.history.held_by(state)
        self._note_unseen_changes(each for each in held if grad_of(each) is None)
        gradients = self._stepping[state] = [each for each in held if each.passes]
        # The program may have put gradients there by hand.
        by_hand = () if gradients else norms_of([t.grad for t in state.tensors if t.is_leaf])
        state.found_nothing = not gradients and all(norm == 0 for norm in by_hand)
        for rule in self.rules:
            rule.before_step(state, gradients)
        for gradient in gradients:
            for source in gradient.passes:
                source.appliers.setdefault(state, self.history.passes[-1].number)
                gradient.applied.add((source, state))
            gradient.norm_after_step = None

    def after_step(self, optimiser: Optimizer) -> OptimiserState:
        state, self.thread.is_inside_torch = self.state_of(optimiser), False
        gradients = self._stepping.pop(state, [])
        # A closure may have run no backward of its own.
        if not gradients and state.has_closure and not internals.in_backward():
            self._stepping[state] = []
            self._apply(state)
            gradients = self._stepping.pop(state)
        state.steps, state.is_stepping = state.steps + 1, False
        self.history.steps += 1
        self.sizes.after_step(state)
        clips = {each.clip for each in gradients if each.clip}
        waiting = [norms for clip in clips for norms in (clip.before, clip.after)]
        norms = Norms([*map(grad_of, gradients)])
        meter = self._step_meters.pop(state, None)
        samples = [each.terms.samples for each in self.history.passes if state in each.appliers]
        samples += meter.finish() if meter else ()
        read_samples(samples, [norms, *waiting, *self.sizes.unread])
        self.sizes.read()
        for gradient, norm in zip(gradients, norms.read(), strict=True):
            gradient.steps, gradient.norm_after_step = gradient.steps + 1, norm
        if not (gradients or internals.in_backward()) and state.found_nothing:
            # An optimiser that needs no gradient moves the weights; weight decay does so too.
            is_still = state.versions == [*map(internals.version_of, state.tensors)]
            state.idle_steps += is_still or any(g.was_cleared for g in self.history.held_by(state))
        updates = meter.updates() if meter else []
        for rule in self.rules:
            rule.after_step(state, gradients)
            if updates:
                rule.after_update(state, updates)
        return state
