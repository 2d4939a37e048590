"""After a backward pass: checks the calls that it reached, and counts the results."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

from gradlint.findings import Finding
from gradlint.launch.monitor import Monitor
from gradlint.launch.options import TraceOptions
from gradlint.launch.progress import progress
from gradlint.results.evidence import Entry, note_entry
from gradlint.results.process import Results
from gradlint.results.status import Status
from gradlint.runtime.checks.real_step import NOT_FINITE
from gradlint.runtime.codes import RuntimeRule, output_kept_alive
from gradlint.runtime.diagnose.declared import Declarations, qualified_names
from gradlint.runtime.diagnose.placing import place
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.watch import Flow, Watch
from gradlint.runtime.session.graph_summary import place_of, place_of_unowned
from gradlint.runtime.session.reproducers import with_reproducer
from gradlint.runtime.session.selection import ReplaySelection
from gradlint.runtime.sites import summarise
from gradlint.runtime.verdict import (
    REAL_STEP,
    SECOND_DERIVATIVE,
    Fault,
    Verdict,
    failed,
    not_asked,
    status_of,
    undecided,
)
from gradlint.runtime.verifier import Verifier

_PATIENCE_PER_REAL_SECOND = 200
"""A replay in float64, without fast kernels, may be this much slower than the real call."""


class Reviewer:
    def __init__(self, options: TraceOptions, results: Results, monitor: Monitor) -> None:
        self.selection = ReplaySelection(options)
        self.declarations = Declarations(options)
        self._options, self._results, self._monitor = options, results, monitor
        self._precedents: dict[tuple[object, ...], Verdict] = {}
        self._seconds_spent = 0.0

    def review(self, watch: Watch, blamed: dict[Call, Fault], *, keeps_graph: bool) -> None:
        """`blamed` holds the calls that the real backward has already shown to be at fault."""
        for name in watch.unowned:
            reason = f"no call that the tracer saw made it ({name})"
            self._results.count(place_of_unowned(name), Status.SKIPPED, 1, reason)
        # The largest replay comes last, when the other records have been freed.
        calls = sorted(watch.flows, key=lambda call: (not call.callee.is_custom, call.size))
        for call in progress(calls, f"gradlint: checking step {self._results.steps}"):
            flow = watch.flows.pop(call)
            self._book(call, flow, self._verdict(call, flow, blamed.get(call)))
            if flow.nodes and not keeps_graph:
                call.release()
        self.selection.end_step()

    def _verdict(self, call: Call, flow: Flow, blame: Fault | None) -> Verdict | None:
        """None for a call that is not replayed."""
        if blame is not None:
            return Verdict.of(failed(blame), check=REAL_STEP)
        if not (flow.is_kept and flow.nodes):
            return None
        if flow.is_unfinished:
            return Verdict.of(not_asked("backward raised before it was done"))
        budget = self._options.time_budget
        if budget is not None and self._seconds_spent >= budget:
            return Verdict.of(not_asked("the time budget was spent"))
        started = time.monotonic()
        verdict = self._check(call, flow)
        self._seconds_spent += time.monotonic() - started
        if verdict.status is not Status.SKIPPED:
            self._precedents.setdefault(call.signature, verdict)
        return verdict

    def _check(self, call: Call, flow: Flow) -> Verdict:
        patience = self._options.replay_timeout + _PATIENCE_PER_REAL_SECOND * call.seconds
        line = call.site.line
        self._monitor.replaying(
            call.callee.name, *((line.path, line.number) if line else (None, None))
        )

        def on_run() -> float:
            self._monitor.expect_progress_within(patience)
            return time.monotonic() + patience

        wants_order_two = self._options.order == 2 and call.callee.is_custom
        precedent = self._precedents.get(call.signature)
        try:
            verdict = Verifier(self.declarations.intent_of, on_run).verify(
                call,
                flow,
                precedent=precedent,
                second_order=flow.creates_graph or (wants_order_two and precedent is None),
            )
        except Exception as error:
            if os.environ.get("GRADLINT_DEBUG"):
                raise
            verdict = Verdict.of(undecided(f"the check itself failed: {summarise(error)}"))
        self._monitor.idle()
        return verdict

    def _book(self, call: Call, flow: Flow, verdict: Verdict | None) -> None:
        results = self._results
        is_repeat = self.selection.is_repeat(call, flow.creates_graph)
        verdict = verdict or Verdict.of(not_asked(self.selection.why_not(call)))
        for fault in verdict.faults:
            self.report(fault, call, flow)
        if call.output_on_ctx is not None:
            message = f"forward keeps its output as `ctx.{call.output_on_ctx}`, a reference cycle"
            self.report(Fault(output_kept_alive.RULE, message, {"phase": "forward"}), call, flow)
        if flow.nodes and is_repeat and verdict.status is not Status.FAILED:
            results.repeated += flow.nodes
        elif flow.nodes:
            reason = f"{call.callee.name}: {verdict.reason}" if verdict.reason else ""
            results.count(place_of(call), verdict.status, flow.nodes, reason)
            if call.callee.is_custom and not call.callee.is_from_torch:
                self._note_function(call, verdict, flow.nodes)
            if flow.creates_graph:
                call.second_order_status = _second_order_status(verdict)
            call.was_counted = True
            if all(each.reason != NOT_FINITE for each in verdict.on(REAL_STEP)):
                self.selection.settle(call, flow.creates_graph)
        if call.second_order_status is None:
            results.repeated += flow.second_order_nodes
        else:
            reason = f"{call.callee.name}: its second derivative was not decided"
            is_decided = call.second_order_status in (Status.VERIFIED, Status.FAILED)
            results.count(
                place_of(call, is_second_order=True),
                call.second_order_status,
                flow.second_order_nodes,
                "" if is_decided else reason,
            )

    def _note_function(self, call: Call, verdict: Verdict, nodes: int) -> None:
        name = qualified_names(call.callee)[0]
        self._results.functions[name][verdict.status] += nodes
        for each in verdict.evidence:
            key = (each.check, None if each.index is None else call.input_name(each.index))
            reason = each.fault.message if each.fault else each.reason
            entry = Entry(each.answer, each.resolution, reason)
            note_entry(self._results.evidence.setdefault(name, {}), key, entry)

    def report_provisionally(self, findings: Iterable[tuple[RuntimeRule, Finding]]) -> None:
        self._results.provisional = {
            (
                rule.code,
                finding.path,
                finding.line,
                finding.location is None and finding.subject,
            ): finding
            for rule, finding in findings
            if not self.declarations.silence(rule, finding, None)
        }
        self._monitor.changed()

    def report(self, fault: Fault, call: Call, flow: Flow | None = None) -> None:
        finding, key = place(fault, call, self._results.steps)
        if not self.declarations.silence(fault.rule, finding, fault.culprit or call.callee):
            if self._options.repro is not None and key not in self._results.findings:
                finding = with_reproducer(finding, fault, call, flow, self._options.repro)
            self._results.add(key, finding)
            self._monitor.changed()


def _second_order_status(verdict: Verdict) -> Status:
    if evidence := verdict.on(SECOND_DERIVATIVE):
        return status_of(evidence)[0]
    return Status.SURROGATE if verdict.status is Status.SURROGATE else Status.SKIPPED
