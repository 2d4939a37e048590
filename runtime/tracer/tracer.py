"""The tracer: intercepts the program, and sends each backward pass to its watch and review."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradlint.core.monitor import Monitor
from gradlint.core.options import TraceOptions, UnsupportedTorch
from gradlint.results.process import Results
from gradlint.results.status import NodeGroup, Status
from gradlint.runtime import internals
from gradlint.runtime.compiled.pairing import Twins
from gradlint.runtime.hooks import (
    attribution,
    compiled,
    cuda_graphs,
    eager,
    extensions,
    regions,
    variables,
    waking,
)
from gradlint.runtime.hooks.usage import own_functions
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.leaks.checker import LeakChecker
from gradlint.runtime.numerics import vectors
from gradlint.runtime.record import ownership
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.call import Call, CallKind
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.engine import intercept_engine
from gradlint.runtime.record.recorder import Recorder, is_capturing
from gradlint.runtime.record.scope import OpaqueCall
from gradlint.runtime.reporting import unrecorded
from gradlint.runtime.reporting.graph_summary import place_of_unowned
from gradlint.runtime.tracer import SUPPORTED, collector
from gradlint.runtime.tracer.backlog import Backlog
from gradlint.runtime.tracer.diagnosis import Diagnosis
from gradlint.runtime.tracer.left_out import LeftOut
from gradlint.runtime.tracer.loop import LoopSession
from gradlint.runtime.tracer.pass_finaliser import PassFinaliser
from gradlint.runtime.tracer.request import Request
from gradlint.runtime.tracer.scheduler import CallScheduler
from gradlint.runtime.tracer.transformed_calls import TransformedCalls
from gradlint.runtime.tracer.twin_passes import TwinPasses
from gradlint.runtime.verify.cap import CallCap

_CAPTURED = (
    "it ran while a CUDA graph was being captured; trace the warm-up steps, or a run without graphs"
)
_installed: list[Tracer] = []
"""Tracers nest; only the last is at work."""


def credit_enclosing(results: Results) -> None:
    """Tell the trace around a `verify`, if there is one, of the Functions that it decided."""
    if _installed:
        decided = Results(
            functions=results.functions, evidence=results.evidence, undeclared=results.undeclared
        )
        _installed[-1]._results.absorb(decided)


class Tracer:
    def __init__(
        self, options: TraceOptions, results: Results, monitor: Monitor, cap: CallCap | None = None
    ) -> None:
        if missing := internals.missing_apis():
            raise UnsupportedTorch(
                f"torch {torch.__version__} lacks {', '.join(missing)}, which the tracer needs; "
                + SUPPORTED
            )
        results.torch_version = str(torch.__version__)
        self._options, self._results, self._monitor = options, results, monitor
        self._scheduler = CallScheduler(options, results, monitor, cap or CallCap())
        results.only_matches = dict(self._scheduler.selection.matches)
        self._recorder = Recorder(self)
        self._recorder.is_off = options.start_step > 1
        self._diagnosis = Diagnosis(self._recorder, self._scheduler)
        self._transformed = TransformedCalls(self._recorder, self._scheduler)
        self._twins = Twins(self._recorder, self._count_step)
        self._leaks = LeakChecker(options, results, monitor, self._recorder)
        # The leak checker and `--watch` follow every op.
        may_narrow = not (results.expectations or options.watch)
        wants_narrow = options.only_narrows_recording and set(options.only) == {"custom"}
        self._recorder.custom_only = may_narrow and wants_narrow
        self._recorder.thread.is_awake = not self._recorder.custom_only
        self._left_out = LeftOut(results, self._scheduler, self._recorder.lock)
        self._hosts: list[Call | None] = []
        """For each backward pass that runs inside a call or a transform, that call."""
        self._patches = Patches()
        self._loop = LoopSession(
            options,
            results,
            monitor,
            self._recorder,
            self._scheduler,
            self._diagnosis,
            self._only_watch,
        )
        self._review = PassFinaliser(
            results,
            monitor,
            self._recorder,
            self._scheduler,
            self._diagnosis,
            self._loop,
            self._twins,
            self._left_out,
            options.time_budget if options.budget_ends_recording and may_narrow else None,
        )
        self._twin_passes = TwinPasses(
            self._twins, self._diagnosis, self._watching, self._run_watched, self._review.finish
        )
        self._is_only_watching = False
        self._watches: list[BackwardObserver] = []
        """One for each thread that is in a backward pass."""

    @property
    def _watch(self) -> BackwardObserver | None:
        """The observer of the backward pass that this thread is running a node for."""
        node = internals.running_node()
        return next((watch for watch in list(self._watches) if watch.covers(node)), None)

    def start(self) -> None:
        if _installed:
            _installed[-1]._patches.close()
        _installed.append(self)
        self._install()

    def stop(self) -> None:
        self._patches.close()
        _installed.remove(self)
        self._recorder.is_off = True  # For the threads that outlive the trace.
        self._recorder.detach_tracker.provenances.parameters.clear()
        self._loop.tracker.history.forget(lambda _: True)
        vectors.release_pools()
        if _installed:
            _installed[-1]._install()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For work that neither this tracer nor one around it is to see."""
        return self._recorder.paused()

    def _install(self) -> None:
        patches, recorder = self._patches, self._recorder
        # A watch needs this too: if it began inside `backward`, torch has put the mode back.
        patches.callback(internals.swap_modes, lambda s: [m for m in s if m is not recorder])
        if self._is_only_watching:
            self._loop.install_watch(patches)
            return
        self._loop.install(patches)
        self._leaks.install(patches)
        eager.intercept_functions(patches, recorder)
        intercept_engine(patches, self._run_backward)
        eager.intercept_threads(patches, recorder)
        attribution.redirect_blame(patches)
        eager.intercept_parameters(patches, recorder)
        eager.intercept_loss_scaling(patches, self._loop.note_loss_scaler)
        eager.hide_from_fast_paths(patches, recorder)
        eager.intercept_storage_resizing(patches, recorder)
        variables.intercept_variables(patches, recorder)
        eager.leave_gradcheck_alone(patches, recorder)
        compiled.intercept_compilation(patches, self._twins)
        cuda_graphs.intercept_cuda_graphs(patches, recorder)
        regions.intercept_transforms(patches, self._twins)
        regions.intercept_scripts(patches, recorder)
        extensions.intercept_extensions(patches, recorder.wake)
        if recorder.custom_only or self._options.budget_ends_recording:
            eager.on_custom_backward(patches, self._note_running)
        if recorder.thread.is_awake:
            internals.swap_modes(lambda stack: [*stack, recorder])
        else:
            waking.wake_for_operators(patches, recorder)

    def _only_watch(self) -> None:
        self._patches.close()
        self._is_only_watching = self._recorder.is_off = True
        self._install()

    def _run_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if internals.is_being_traced():
            return run(*args, **kwargs)
        if recorder.is_off and not recorder.thread.is_paused:
            return self._pass_over(run, args, kwargs)
        if recorder.is_paused:
            return run(*args, **kwargs)
        if internals.transforms_active() or recorder.thread.scope is not None:
            return self._run_inside(run, args, kwargs)
        recorder.finish_postponed()
        request = Request(*args, **kwargs)
        if is_capturing():
            return self._stand_aside(request, lambda: run(*args, **kwargs))
        if (watch := self._watch) is not None:
            return self._run_watched(watch, request, lambda: run(*args, **kwargs))
        if self._twins.is_in_twin:
            return self._twin_passes.run_own(request, lambda: run(*args, **kwargs))
        if recorder.custom_only and self._left_out.count_if_idle(request.roots):
            return self._run_idle(lambda: run(*args, **kwargs))
        with collector.sparing(request.roots):
            return self._run_pass(run, request, args, kwargs)

    def _run_pass(self, run: Callable[..., Any], request: Request, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        watch = BackwardObserver(recorder, self._scheduler.selection.wants)
        if not request.keep_graph:
            watch.on_done = functools.partial(self._review.early, Backlog())
        with recorder.bookkeeping():
            self._results.steps += 1
            if self._options.steps is not None:
                self._results.defined = own_functions()
            self._loop.tracker.sizes.before_pass()
            if not recorder.custom_only:
                self._loop.tracker.before_pass()
        try:
            with self._watching(watch):
                result = self._run_watched(watch, request, lambda: run(*args, **kwargs))
        except Exception as error:
            self._review.finish(watch, request, error)
            raise
        self._twin_passes.run_due(run, watch, request)
        self._review.finish(watch, request, None)
        with self._review.lock:
            self._loop.go_on()
        return result

    def _count_step(self) -> None:
        with self._review.lock:
            self._results.steps += 1
            self._monitor.changed()
            self._loop.go_on()

    def _run_inside(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A backward inside a Function, a region or a transform is part of that one call."""
        recorder, scope = self._recorder, self._recorder.thread.scope
        if not (recorder.custom_only or self._twins.is_beside_twin):
            self._note_unwatched(args, kwargs)
        self._hosts.append(scope.call if scope else None)
        try:
            if internals.transforms_active() or (recorder.custom_only and not self._watches):
                return run(*args, **kwargs)
            with internals.with_mode(recorder):
                return run(*args, **kwargs)
        finally:
            self._hosts.pop()

    def _run_idle(self, run: Callable[[], Any]) -> Any:
        recorder = self._recorder
        self._results.steps += 1
        if recorder.memory.has_snapshots:
            with internals.with_mode(recorder):
                result = run()
        else:
            result = run()
        with self._review.lock:
            self._monitor.changed()
            self._loop.go_on()
        return result

    def _note_running(self, node: Node) -> None:
        recorder = self._recorder
        if recorder.custom_only and not recorder.is_paused and ownership.owner_of(node) is None:
            with recorder.lock:
                host = self._hosts[-1] if self._hosts else None
                unrecorded.note_running(self._results, node, host, is_nested=bool(self._hosts))

    @contextlib.contextmanager
    def _watching(self, watch: BackwardObserver | None = None) -> Iterator[BackwardObserver]:
        watch = watch or BackwardObserver(self._recorder, self._scheduler.selection.wants)
        self._watches.append(watch)
        try:
            yield watch
        finally:
            self._watches.remove(watch)
            self._recorder.thread.is_recomputing = False
            self._recorder.sites.recomputing.module = None
            watch.detach()

    def _stand_aside(self, request: Request, run: Callable[[], Any]) -> Any:
        for node in ownership.walk(request.roots):
            if not internals.is_accumulator(node):
                group = NodeGroup(Status.SKIPPED, cause=_CAPTURED)
                self._results.count(place_of_unowned(node.name()), group, 1)
        unrecorded.note_unwatched(self._results, list(ownership.walk(request.roots)), None)
        with self._recorder.paused():
            result = run()
        self._results.steps += 1
        self._monitor.changed()
        self._loop.go_on()
        return result

    def _note_unwatched(self, args: Any, kwargs: Any) -> None:
        with self._recorder.bookkeeping():
            request, scope = Request(*args, **kwargs), self._recorder.thread.scope
            nodes, known = ownership.walk_unowned(request.roots), len(self._results.unrecorded)
            unrecorded.note_unwatched(self._results, nodes, scope.call if scope else None)
            if self._watches:
                self._diagnosis.note_nested_backward(request.roots, request.inputs)
            if len(self._results.unrecorded) > known:
                self._monitor.changed()

    def _pass_over(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A step before the first that is to be traced."""
        is_outermost = not (internals.in_backward() or internals.transforms_active())
        result = run(*args, **kwargs)
        self._results.steps += is_outermost
        self._recorder.is_off = self._results.steps + 1 < self._options.start_step
        self._monitor.changed()
        return result

    def _run_watched(
        self, watch: BackwardObserver, request: Request, run: Callable[[], Any]
    ) -> Any:
        recorder = self._recorder
        with recorder.bookkeeping():
            if not recorder.custom_only:
                recorder.adopt_stale_views([t for t in request.tensors if isinstance(t, Tensor)])
                if not self._twins.is_in_twin:
                    self._diagnosis.note_losses(request.tensors, is_outermost=not watch.running)
            watch.note_recomputation(request.tensors)
            partial = bool(request.inputs)
            watch.attach(request.roots, create_graph=request.create_graph, partial=partial)
        recorder.thread.entered = OpaqueCall(recorder.memory, None, None)
        try:
            # The mode is off while it handles `backward`, but hooks and checkpoints must be seen.
            with internals.with_mode(recorder):
                return run()
        finally:
            recorder.thread.entered = None

    def call_raised(self, call: Call | None, error: Exception) -> None:
        self._diagnosis.of_forward_error(call, error)

    def writes_inside(
        self, call: Call | None, op: Callee, written: Tensor, tensors: Sequence[Tensor]
    ) -> Callable[[], None] | None:
        if not (self._watches and internals.in_backward()):
            return None
        # Inside a custom Function, backward may have been nested, past the watch.
        watch = self._watch if call is None or call.callee.is_from_torch else None
        others = watch.others_waiting_for(written) if watch else None
        is_first = self._results.steps == self._options.start_step
        return self._diagnosis.of_hook_write(op, written, tensors, others, is_first_step=is_first)

    def saw_op(self, op: Callee, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        self._loop.tracker.saw_op(op, tensors, written)

    def will_apply(self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._transformed.check(callee, args, kwargs)

    def assigns_grad(self, leaf: Tensor, value: object) -> None:
        self._loop.tracker.saw_assignment(leaf, value)

    def reason_to_pass_over(self, callee: Callee, kind: Callable[[], CallKind]) -> str | None:
        return self._scheduler.selection.reason_to_pass_over(callee, kind)

    def internal_error(self, error: Exception) -> None:
        self._scheduler.internal_error(error)
