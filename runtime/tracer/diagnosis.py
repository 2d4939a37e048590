"""What the real run shows without any replay: errors, NaNs, and writes by hooks."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradlint.core.findings import Severity
from gradlint.runtime.codes import backward_raises, gradient_overwritten, non_finite_gradient
from gradlint.runtime.evidence import Fault
from gradlint.runtime.explain import exceptions, hook_writes, nan_origin
from gradlint.runtime.explain.nonfinite import explain_origin
from gradlint.runtime.numerics.readings import Read
from gradlint.runtime.record.autocast import Autocast
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.record.memory import storage_of
from gradlint.runtime.record.random_state import NO_RANDOM_STATE
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.sites import Origin, origin_of, summarise
from gradlint.runtime.tracer.scheduler import CallScheduler
from gradlint.runtime.training.rule import LoopRule

_BACKWARD = Callee("backward", Kind.BUILTIN, torch.autograd.backward)


class Diagnosis:
    def __init__(self, recorder: Recorder, scheduler: CallScheduler) -> None:
        self._recorder, self._scheduler = recorder, scheduler
        self._provenances = recorder.detach_tracker.provenances
        self.rules: Sequence[LoopRule] = ()
        """The loop's rules, which are told where each backward starts."""
        self._has_loss_scaler = False
        self._real: BackwardObserver | None = None
        self._hosts: dict[Call, Call] | None = None
        self._explained: weakref.WeakSet[Call] = weakref.WeakSet()

    def note_loss_scaling(self) -> None:
        self._has_loss_scaler = True

    def note_losses(self, losses: Sequence[object], *, is_outermost: bool) -> None:
        self._recorder.detach_tracker.is_training = True
        for rule in self.rules:
            rule.saw_losses(losses, is_outermost=is_outermost)

    def note_nested_backward(self, roots: Sequence[Node | None], inputs: Sequence[object]) -> None:
        for rule in self.rules:
            rule.saw_nested_backward(roots, inputs)

    def of_pass(
        self,
        watch: BackwardObserver,
        roots: Sequence[Any],
        seeds: Sequence[Tensor | None],
        error: Exception | None,
        *,
        fills_grad: bool,
        read: Read,
    ) -> dict[Call, Fault]:
        """The calls that this backward pass has shown to be at fault."""
        if error is not None:
            return self._of_error(watch, roots, error)
        born = nan_origin.origins(watch.executions, read)
        if self._recorder.custom_only:
            born = [call for call in born if not nan_origin.is_given_non_finite(call)]
        if self._hosts is not None:
            born = [call for call in born if call in self._hosts]
        born = [call for call in born if call not in self._explained]
        if not born or not all(s is None or s.to_dense().isfinite().all() for s in seeds):
            return {}
        is_scaled = self._has_loss_scaler or nan_origin.is_loss_scaled(
            (self._real or watch).executions
        )
        faults = {c: explain_origin(c, watch.flows.get(c), is_loss_scaled=is_scaled) for c in born}
        if self._hosts is not None:
            self._explained.update(self._hosts[call] for call in born if faults[call])
        how = {} if fills_grad else {non_finite_gradient.RETURNED: True}
        return {
            call: dataclasses.replace(fault, evidence={**fault.evidence, **how})
            for call, fault in faults.items()
            if fault is not None
        }

    @contextlib.contextmanager
    def of_twins(self, real: BackwardObserver, hosts: Mapping[Call, Call | None]) -> Iterator[None]:
        """A twin's op takes the blame for a NaN that the real pass traces to the call around it."""
        with self._recorder.bookkeeping():
            born = nan_origin.origins(real.executions)
            self._hosts = {call: host for call, host in hosts.items() if host and host in born}
        self._real = real
        try:
            yield
        finally:
            self._hosts = self._real = None

    def _of_error(
        self, watch: BackwardObserver, roots: Sequence[Any], error: Exception
    ) -> dict[Call, Fault]:
        watch.mark_unfinished()
        if (node := exceptions.anomalous_node(error, watch.executions)) is not None:
            return self._of_anomaly(watch, node)
        here = self._here(_BACKWARD)
        owner = watch.running[-1][1] if watch.running else None
        if owner is not None:
            fault = exceptions.explain_backward_error(owner.call, error, here.site.line)
            return {} if fault is None else {owner.call: fault}
        losses = [root for root in roots if isinstance(root, Tensor) and not root.requires_grad]
        # A narrow trace does not see the cut that may explain it.
        is_seen = losses and not self._recorder.custom_only
        if is_seen and not any(self._provenances.of(loss).last_cuts for loss in losses):
            cure = "compute the loss with torch ops, from parameters that are not all frozen"
            message = "backward raises, as the loss requires no gradient"
            evidence = {"exception": summarise(error)}
            self._scheduler.report(Fault(backward_raises.RULE, message, evidence, help=cure), here)
        return {}

    def _of_anomaly(self, watch: BackwardObserver, node: Node) -> dict[Call, Fault]:
        """A NaN that a later mask would wipe out counts too, as it has stopped the program."""
        blamed = {}
        for call in nan_origin.origins_of_anomaly(watch.executions, node):
            fault = explain_origin(call, watch.flows.get(call), is_loss_scaled=False)
            if fault is not None and call in watch.flows:
                blamed[call] = fault
            elif fault is not None:  # It was born in a forward that backward has not come to.
                self._scheduler.report(fault, call)
        return blamed

    def of_forward_error(self, call: Call | None, error: Exception) -> None:
        line = self._recorder.sites.current().line
        if explained := exceptions.explain_view_error(self._recorder.latest_custom, error, line):
            self._scheduler.report(explained[1], explained[0])
        elif call is not None and (fault := exceptions.explain_apply_error(call, error)):
            self._scheduler.report(fault, call)

    def of_hook_write(
        self,
        op: Callee,
        written: Tensor,
        tensors: Sequence[Tensor],
        others: int | None,
        *,
        is_first_step: bool,
    ) -> Callable[[], None] | None:
        """What to call after the write. `others` is as in `Watch.others_waiting_for`."""
        if storage_of(written) is None or not (frames := hook_writes.hook_frames()):
            return None
        if others is None and not hook_writes.was_given(frames[-1], written):
            return None
        only_looks = hook_writes.only_looks(frames, op, written, tensors[1:])
        # In later steps, a leaf's own `.grad` cannot be told from the gradient on its way there.
        is_noted = others is not None and is_first_step
        is_own = origin_of(frames[0].f_code.co_filename) is Origin.USER
        if not (only_looks or others or (is_noted and is_own)):
            return None
        shared = ", which another branch has yet to read" * bool(others)
        deed, cure = "changes its gradient", "return a new tensor from the hook"
        if only_looks:
            deed = "that records its gradient also changes it"
            cure = "compute what is recorded out of place, or from a clone of the gradient"
        message = f"a hook {deed} in place with `{op.name}`{shared}"
        severity = None if others or only_looks else Severity.NOTE
        fault = Fault(gradient_overwritten.RULE, message, {}, cure, severity)
        here, before = self._here(op), written.detach().clone()

        def report_if_changed() -> None:
            if hook_writes.has_changed(before, written.detach()):
                self._scheduler.report(fault, here)

        return report_if_changed

    def _here(self, callee: Callee) -> Call:
        """Stands for a call that made no node, so that a fault in it can be placed."""
        site = self._recorder.sites.current()
        return Call(callee, site, (), {}, [], NO_RANDOM_STATE, Autocast({}))
