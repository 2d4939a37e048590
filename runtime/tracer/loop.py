"""The trace's view of the training loop: its findings so far, and whether it has seen enough."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch.autograd.graph import Node
from torch.optim import Optimizer

from gradlint.core.monitor import Monitor
from gradlint.core.options import DEFAULT_STEPS, TraceOptions
from gradlint.results.process import Results
from gradlint.runtime import internals
from gradlint.runtime.codes import parameter_without_gradient
from gradlint.runtime.hooks import eager
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.record import ownership
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.tracer.diagnosis import Diagnosis
from gradlint.runtime.tracer.request import Request
from gradlint.runtime.tracer.scheduler import CallScheduler
from gradlint.runtime.training import optimiser_hooks as training
from gradlint.runtime.training.context import LoopContext
from gradlint.runtime.training.history import OptimiserState
from gradlint.runtime.training.reductions import Terms
from gradlint.runtime.training.replication import Replication
from gradlint.runtime.training.tracker import GradientTracker
from gradlint.runtime.training.watching import FinitenessWatch
from gradlint.runtime.training.wording import LoopFault

_MOST_STEPS_ON_SUSPICION = 50
"""How long an open suspicion extends the trace. Settled built-in ops are not replayed meanwhile."""
_LOSS_DEPTH = 4


class LoopSession:
    def __init__(
        self,
        options: TraceOptions,
        results: Results,
        monitor: Monitor,
        recorder: Recorder,
        scheduler: CallScheduler,
        diagnosis: Diagnosis,
        only_watch: Callable[[], None],
    ) -> None:
        self._options, self._results, self._monitor = options, results, monitor
        self._recorder, self._scheduler, self._diagnosis = recorder, scheduler, diagnosis
        self._only_watch = only_watch
        context = LoopContext(recorder, results, monitor, scheduler.declarations)
        self.tracker = GradientTracker(context)
        self._replication = Replication(context, self.tracker.rules)
        diagnosis.rules = self.tracker.rules
        self._is_suspicious = False
        self._blames_missing_gradients = False
        recorder.detach_tracker.on_update = self._reconsider

    def install(self, patches: Patches) -> None:
        training.intercept_construction(patches, self._recorder, self.tracker, self._on_built)
        training.intercept_clipping(patches, self._recorder, self.tracker)
        self._replication.install(patches)
        training.on_steps(patches, self._before_step, self._after_step)

    def install_watch(self, patches: Patches) -> None:
        def report(fault: LoopFault | None) -> None:
            if fault is not None:
                found = [(fault.rule, fault.finding(self.tracker.name_of, sites.models))]
                self._scheduler.report_provisionally("watch", found)
            self._monitor.changed()

        sites = self._recorder.sites
        watch = FinitenessWatch(self._results, self.tracker, lambda: sites.current().line, report)
        watch.install(patches)
        eager.intercept_loss_scaling(patches, self.note_loss_scaler)

    def note_loss_scaler(self, scaler: object) -> None:
        self._diagnosis.note_loss_scaling()
        self.tracker.sizes.scaler = self.tracker.history.scaler = scaler
        self.tracker.is_loss_scaled = True

    def after_backward(self, watch: BackwardObserver, request: Request) -> None:
        for rule in self.tracker.rules:
            rule.after_backward(request.roots, watch)

    def after_twin_pass(self, watch: BackwardObserver) -> None:
        for rule in self.tracker.rules:
            rule.after_twin_pass(watch)

    def after_pass(self, watch: BackwardObserver, request: Request) -> None:
        loss = _loss_of(request.roots, self._recorder)
        terms = Terms(request.roots, request.grad_tensors, watch.executions)
        self.tracker.after_pass(watch, self._results.steps, loss, terms)

    def judge(self, *, is_cut_short: bool = False) -> None:
        if self._recorder.custom_only:
            return
        history = self.tracker.history
        self._recorder.detach_tracker.provenances.forget_discarded(
            lambda each: history.find(each) is not None
        )
        faults = self.tracker.faults()
        is_open = any((f.is_open or f.may_be_staged) and not f.is_note for f in faults)
        self._is_suspicious = is_open or any(rule.wants_more_steps for rule in self.tracker.rules)
        self._blames_missing_gradients = any(
            fault.rule is parameter_without_gradient.RULE for fault in faults
        )
        may_go_on = is_cut_short or self._monitor.may_go_on(self._updates)
        self._replication.note_ending(is_cut_short=may_go_on)
        name_of, models = self.tracker.name_of, self._recorder.sites.models
        is_stopped = is_cut_short or (may_go_on and self._monitor.stops_program)
        found = [
            (each.rule, each.finding(name_of, models, may_go_on=may_go_on, is_stopped=is_stopped))
            for each in faults
        ]
        self._scheduler.report_provisionally("loop", found)

    def _reconsider(self) -> None:
        """A target network is averaged after the backward, which may have been the last one."""
        if self._blames_missing_gradients:
            self.judge()
            self._monitor.changed()

    def go_on(self) -> None:
        """May end the program, or the recording."""
        self._monitor.step_finished(self._updates)
        results = self._results
        seen = self._updates if results.optimisers else results.steps - self._options.start_step + 1
        if self._options.watch and seen >= DEFAULT_STEPS and not self.tracker.is_stepping:
            with self._recorder.bookkeeping():
                self.judge(is_cut_short=True)
            self._monitor.changed()
            self._only_watch()

    @property
    def _updates(self) -> int:
        """The optimiser steps that count towards the end of the trace: none while a suspicion is
        open."""
        updates = self._results.updates
        is_suspicious = not self._recorder.custom_only and self._is_suspicious
        is_waiting = is_suspicious and updates < _MOST_STEPS_ON_SUSPICION
        return 0 if is_waiting else updates

    def _on_built(self, state: OptimiserState) -> None:
        self._results.optimisers += 1

    def _is_following(self) -> bool:
        return not self._recorder.is_paused and not internals.transforms_active()

    def _before_step(self, optimiser: Optimizer, has_closure: bool) -> None:
        if self._is_following() and not self._recorder.custom_only:
            with self._recorder.bookkeeping():
                self.tracker.before_step(optimiser, has_closure=has_closure)

    def _after_step(self, optimiser: Optimizer) -> None:
        if not self._is_following():
            return
        results = self._results
        with self._recorder.bookkeeping():
            if self._recorder.custom_only:
                state = self.tracker.state_of(optimiser)
                state.steps, state.is_stepping = state.steps + 1, False
            else:
                state = self.tracker.after_step(optimiser)
            # One that solves something inside a Function's forward is not the loop's.
            if self._recorder.thread.scope is None or internals.in_backward():
                results.updates = max(results.updates, state.steps)
                results.optimisers = max(results.optimisers, len(self.tracker.history.optimisers))
        # A step in a hook, or inside another step, is judged when that is over.
        if self._recorder.thread.scope is None and not self.tracker.is_stepping:
            with self._recorder.bookkeeping():
                self.judge()
                self._monitor.changed()
            self.go_on()


def _loss_of(roots: Sequence[Node | None], recorder: Recorder) -> object:
    """The lines that computed the loss and called backward. A trainer adds steps of its own."""
    lines, node = [recorder.sites.current().line], roots[0] if roots else None
    while node is not None and len(lines) <= _LOSS_DEPTH:
        owner = ownership.owner_of(node)
        lines.append(owner.call.site.line if owner else None)
        node = next((each for each, _ in node.next_functions if each is not None), None)
    return tuple(lines)
