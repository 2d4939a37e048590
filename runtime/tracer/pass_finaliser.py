"""Puts the diagnoses, replays and loop rules of one backward pass in order, and times them."""

from __future__ import annotations

import threading
import time

from gradlint.core.monitor import Monitor
from gradlint.results.process import Results
from gradlint.runtime.compiled.pairing import Twins
from gradlint.runtime.record import ownership
from gradlint.runtime.record.backward_observer import BackwardObserver, ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.replay.isolation import neutral_settings
from gradlint.runtime.reporting import unrecorded
from gradlint.runtime.reporting.graph_summary import named_leaves, summarise_graph
from gradlint.runtime.tracer.backlog import Backlog
from gradlint.runtime.tracer.diagnosis import Diagnosis
from gradlint.runtime.tracer.left_out import LeftOut
from gradlint.runtime.tracer.loop import LoopSession
from gradlint.runtime.tracer.request import Request
from gradlint.runtime.tracer.scheduler import CallScheduler


class PassFinaliser:
    def __init__(
        self,
        results: Results,
        monitor: Monitor,
        recorder: Recorder,
        scheduler: CallScheduler,
        diagnosis: Diagnosis,
        loop: LoopSession,
        twins: Twins,
        left_out: LeftOut,
        recording_budget: float | None,
    ) -> None:
        """After `recording_budget` seconds of the tracer's own work, the trace turns narrow."""
        self._results, self._monitor = results, monitor
        self._recorder, self._scheduler, self._diagnosis = recorder, scheduler, diagnosis
        self._loop, self._twins, self._left_out = loop, twins, left_out
        self._recording_budget = recording_budget
        self._seconds_reviewing = 0.0
        self._remains: dict[object, ownership.Ownership] = {}
        self.lock = threading.RLock()
        """One thread reviews at a time."""

    def early(self, backlog: Backlog, call: Call, flow: ObservedGradients) -> None:
        recorder, started = self._recorder, time.perf_counter()
        # The engine's thread must not wait for another thread's review.
        if call in recorder.follower.detours.needed or not self.lock.acquire(blocking=False):
            return
        try:
            with recorder.paused():
                if batch := backlog.add(call, flow):
                    with neutral_settings():
                        self._scheduler.review_early(batch)
        except Exception as fault:
            self._scheduler.internal_error(fault)
        finally:
            self._seconds_reviewing += time.perf_counter() - started
            self.lock.release()

    def finish(self, watch: BackwardObserver, request: Request, error: Exception | None) -> None:
        recorder = self._recorder
        with self.lock:
            self._results.only_matches = dict(self._scheduler.selection.matches)
            started = time.perf_counter()
            try:
                with recorder.paused(), neutral_settings():
                    self._review(watch, request, error)
                    self._spend(time.perf_counter() - started)
            except Exception as fault:
                self._scheduler.internal_error(fault)
            with recorder.lock:
                recorder.memory.budget.expire()
                self._monitor.changed()

    def _spend(self, seconds: float) -> None:
        self._seconds_reviewing += seconds
        recorder, budget = self._recorder, self._recording_budget
        if budget is not None and self._seconds_reviewing + recorder.seconds >= budget:
            with recorder.lock:
                self._loop.judge(is_cut_short=True)
                self._scheduler.selection.is_out_of_time = recorder.custom_only = True

    def _review(self, watch: BackwardObserver, request: Request, error: Exception | None) -> None:
        # Replays run outside the lock: a Function may wait for a thread that calls torch.
        with self._recorder.lock:
            fills_grad = request.accumulate_grad and error is None
            self._summarise_graph(watch, fills_grad=fills_grad and not self._twins.is_in_twin)
            sizes = self._loop.tracker.sizes
            if not self._recorder.custom_only:
                self._loop.after_backward(watch, request)
            blamed = self._diagnosis.of_pass(
                watch,
                request.tensors,
                request.grad_tensors,
                error,
                fills_grad=fills_grad,
                read=sizes.read,
            )
            fills_grad &= not self._twins.is_in_twin
            if self._recorder.custom_only:
                self._left_out.count(each.node for each in watch.executions if not each.owner)
                unrecorded.note_watched(self._results, (e for e in watch.executions if e.owner))
            else:
                self._scheduler.counter.count_unowned(watch.unowned)
                self._scheduler.counter.count_sums(watch.sums)
                unrecorded.note_watched(self._results, watch.executions)
                if fills_grad:
                    with self._recorder.bookkeeping():
                        self._loop.after_pass(watch, request)
                elif self._twins.is_in_twin and request.accumulate_grad:
                    with self._recorder.bookkeeping():
                        self._loop.after_twin_pass(watch)
            if not self._twins.is_in_twin:
                self._recorder.follower.detours.end_pass(watch.flows)
            watch.executions.clear()
        self._scheduler.review(watch, blamed, keeps_graph=request.keep_graph)
        with self._recorder.lock:
            watch.shrink_records(self._remains)
            self._loop.judge()

    def _summarise_graph(self, watch: BackwardObserver, *, fills_grad: bool) -> None:
        try:
            summarise_graph(self._results.graph, watch.executions)
            if fills_grad:
                self._loop.tracker.sizes.after_pass(
                    self._results.steps, named_leaves(watch.executions)
                )
        except Exception as fault:  # A picture is not worth the review that comes next.
            self._scheduler.internal_error(fault)
