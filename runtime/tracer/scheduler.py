"""After a backward pass: checks the calls that it reached, and counts the results."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator

from gradlint.config.intent import Intent
from gradlint.core.extent import Extent
from gradlint.core.findings import Finding, Severity
from gradlint.core.monitor import Monitor
from gradlint.core.options import TraceOptions
from gradlint.core.progress import progress
from gradlint.results.evidence import FORMULA
from gradlint.results.process import Key, Results
from gradlint.results.status import Status
from gradlint.runtime.codes import (
    RuntimeRule,
    incorrect_second_derivative,
    output_kept_alive,
    parameter_without_gradient,
)
from gradlint.runtime.codes.non_finite_gradient import RETURNED
from gradlint.runtime.evidence import REAL_STEP, Fault, Verdict, failed, not_asked, status_of
from gradlint.runtime.record.backward_observer import BackwardObserver, ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.record.transform_rules import Use
from gradlint.runtime.replay.sandbox import Sandbox
from gradlint.runtime.reporting.counting import NodeCounter
from gradlint.runtime.reporting.graph_summary import place_of
from gradlint.runtime.reporting.placing import place
from gradlint.runtime.reporting.reproducers import is_about, with_reproducer
from gradlint.runtime.reporting.witness import with_witness
from gradlint.runtime.search.exploration import Exploration
from gradlint.runtime.search.smallest_example import example_of
from gradlint.runtime.sites import IS_OWN_ERROR, Site, summarise
from gradlint.runtime.source.declarations import Declarations
from gradlint.runtime.verify.batches import Batches
from gradlint.runtime.verify.cap import CallCap
from gradlint.runtime.verify.checks.chains import Chains, as_link
from gradlint.runtime.verify.joint import JointReview
from gradlint.runtime.verify.previous_verdicts import PreviousVerdicts
from gradlint.runtime.verify.selection import OUT_OF_TIME, ReplaySelection, name_of
from gradlint.runtime.verify.verifier import Verifier

_PATIENCE_PER_REAL_SECOND = 200
"""A replay in float64, without fast kernels, may be this much slower than the real call."""


class CallScheduler:
    def __init__(
        self, options: TraceOptions, results: Results, monitor: Monitor, cap: CallCap
    ) -> None:
        self.selection = ReplaySelection(options, cap)
        self.declarations = Declarations(options)
        self._options, self._results, self._monitor = options, results, monitor
        self.counter = NodeCounter(results, self.selection)
        self._previous_verdicts = PreviousVerdicts()
        self._batches = Batches(
            self._previous_verdicts,
            lambda call: self.may_replay(call.callee, call.site),
            self._replaying,
        )
        self._proved: weakref.WeakKeyDictionary[Call, Verdict] = weakref.WeakKeyDictionary()
        self._exploration = Exploration(options, self.declarations.intent_of)
        self._joint = JointReview(
            options.replay_timeout,
            self.declarations.intent_of,
            self._why_not_jointly,
            self._replaying,
        )
        self._joint_verdicts: dict[Call, Verdict] = {}
        self._seconds_spent = 0.0
        self._provisional: dict[str, dict[tuple[object, ...], Finding]] = {}

    def review(
        self, watch: BackwardObserver, blamed: dict[Call, Fault], *, keeps_graph: bool
    ) -> None:
        """`blamed` holds the calls that the real backward has already shown to be at fault."""
        # First, while the ranks are still abreast.
        self._joint_verdicts = self._joint.verdicts(watch.flows)
        # The largest replay comes last, when the other records have been freed.
        calls = sorted(watch.flows, key=lambda call: (not call.callee.is_custom, call.size))
        custom = [call for call in calls if call.callee.is_custom]
        mismatched: dict[Call, Verdict] = {}
        shown = progress(calls, f"gradlint: checking step {self._results.steps}")
        for call in self._batches.ahead_of(shown, watch.flows):
            verdict = self._verdict(call, watch.flows[call], blamed.get(call))
            if call.callee.is_custom and _is_mismatch(verdict) and len(custom) > 1:
                mismatched[call] = verdict
                self._report_for_now(call, verdict)
            else:
                self._conclude(call, watch.flows[call], verdict)
            # Custom calls are kept to the last of them, since neighbours may form a chain.
            done = [] if call.callee.is_custom else [call]
            if custom and call is custom[-1]:
                for each, final in (mismatched | self._of_chains(watch, mismatched)).items():
                    self._conclude(each, watch.flows[each], final)
                done = custom
            for each in done:
                if watch.flows.pop(each).nodes and not keeps_graph:
                    each.release()
        self.counter.end_step()

    def review_early(self, flows: dict[Call, ObservedGradients]) -> None:
        """While backward runs. A call that bore a NaN or killed a gradient gets no direct proof,
        so its values stay for the diagnosis."""
        for call, verdict in self._batches.proofs_of(flows).items():
            if verdict is not None:
                self._proved[call] = verdict
                self._previous_verdicts.note(call, verdict)
                call.drop_values()
                flows[call].drop_values()

    def may_replay(self, callee: Callee, site: Site) -> bool:
        budget = self._options.time_budget
        if self.selection.is_out_of_time or (budget is not None and self._seconds_spent >= budget):
            return False
        is_included = self.selection.includes(callee, site)
        return is_included and not self.declarations.intent_of(callee).no_replay

    def review_rules(self, call: Call, use: Use) -> None:
        """Checks the `jvp` and `vmap` rules of a call under a transform, which has no nodes to
        count."""
        with self._replaying(call) as on_run:
            verifier = Verifier(self.declarations.intent_of, on_run, self._options.spares_packages)
            verdict = verifier.verify_rules(call, use)
            for fault in verdict.faults:
                self.report(fault, call)
            self.counter.note_evidence(name_of(call.callee), call, verdict)
            self._monitor.changed()

    def _verdict(self, call: Call, flow: ObservedGradients, blame: Fault | None) -> Verdict:
        if blame is not None:
            return Verdict.of(failed(blame), check=REAL_STEP)
        if (proved := self._proved.pop(call, None)) is not None:
            return proved
        if call in self._joint_verdicts:
            return self._joint_verdicts.pop(call)
        if (reason := self._why_not(call, flow)) is not None:
            return Verdict.of(not_asked(reason))
        budget = self._options.time_budget
        proof = self._batches.proofs.get(call)
        if proof is None and budget is not None and self._seconds_spent >= budget:
            return Verdict.of(not_asked(OUT_OF_TIME))
        work = Sandbox.work
        verdict = proof or self._verify(call, flow, self.declarations.intent_of)
        self.selection.charge(call, Sandbox.work - work)
        self._previous_verdicts.note(call, verdict)
        if self._exploration.wants(call, verdict):
            with self._replaying(call) as on_run:
                left = math.inf if budget is None else budget - self._seconds_spent
                found = self._exploration.of(call, verdict, on_run, left)
                return Verdict([*verdict.evidence, *found])
        return verdict

    def _why_not(self, call: Call, flow: ObservedGradients) -> str | None:
        if not (flow.is_kept and flow.nodes and self.selection.still_wants(call)):
            return self.selection.why_not(call)
        return "backward raised before it was done; mend that first" if flow.is_unfinished else None

    def _why_not_jointly(self, call: Call, flow: ObservedGradients) -> str | None:
        budget = self._options.time_budget
        is_spent = budget is not None and self._seconds_spent >= budget
        return self._why_not(call, flow) or (OUT_OF_TIME if is_spent else None)

    def _verify(
        self, call: Call, flow: ObservedGradients, intents: Callable[[Callee], Intent]
    ) -> Verdict:
        previous_verdict = self._previous_verdicts.of(call)
        wants_order_two = (
            self._options.order == 2 and call.callee.is_custom and previous_verdict is None
        )
        with self._replaying(call) as on_run:
            return Verifier(
                intents, self.selection.limited(call, on_run), self._options.spares_packages
            ).verify(
                call,
                flow,
                previous_verdict=previous_verdict,
                second_order=flow.creates_graph or wants_order_two,
                was_tried=call in self._batches.proofs,
            )
        return Verdict.of(not_asked("gradlint itself failed to check it; please report that"))

    @contextlib.contextmanager
    def _replaying(self, call: Call, wait: float = 0.0) -> Iterator[Callable[[], float]]:
        """Tells the monitor, spends the budget, and books a crash as the tracer's own error."""
        patience = self._options.replay_timeout + _PATIENCE_PER_REAL_SECOND * call.seconds
        line, started, spent = call.site.line, time.thread_time(), self._seconds_spent
        self._monitor.replaying(
            call.callee.name, *((line.path, line.number) if line else (None, None))
        )

        def on_run() -> float:
            self._monitor.expect_progress_within(patience + 2 * wait)
            if time.thread_time() > (self._options.deadline or math.inf):
                raise ReplayRefused("the time for it was spent; raise `--timeout`")
            return time.monotonic() + patience

        try:
            yield on_run
        except Exception as error:
            self.internal_error(error)
        self._monitor.idle()
        self._seconds_spent = spent + time.thread_time() - started

    def internal_error(self, error: Exception) -> None:
        if os.environ.get("GRADLINT_DEBUG"):
            setattr(error, IS_OWN_ERROR, True)
            raise error
        self._results.internal_errors[summarise(error)] += 1

    def _of_chains(
        self, watch: BackwardObserver, mismatched: dict[Call, Verdict]
    ) -> dict[Call, Verdict]:
        """New verdicts on the failed calls that are exact together with their neighbours."""
        wrong = {call for call, verdict in mismatched.items() if verdict.status is Status.FAILED}
        if not wrong or len({call.callee.name for call in mismatched}) < 2:
            return {}
        chains, verdicts = Chains(watch.links()), dict[Call, Verdict]()
        for group in (*chains.among(wrong), *chains.among(mismatched)):
            if not (links := group & wrong - verdicts.keys()):
                continue
            is_exact = False
            with self._replaying(max(group, key=lambda call: call.seconds)) as on_run:
                is_exact = chains.is_exact(group, on_run)
            for call in links if is_exact else ():
                rest = self._verify(call, watch.flows[call], lambda _: Intent(surrogate=True))
                verdicts[call] = as_link(mismatched[call], rest)
        return verdicts

    def _conclude(self, call: Call, flow: ObservedGradients, verdict: Verdict) -> None:
        for fault in verdict.faults:
            self.report(fault, call, flow)
        if call.output_on_ctx is not None:
            message = f"forward keeps its output as `ctx.{call.output_on_ctx}`, a reference cycle"
            self.report(Fault(output_kept_alive.RULE, message, {"phase": "forward"}), call, flow)
        self.counter.count(call, flow, verdict)
        for order, nodes in sorted(flow.derived_nodes.items()):
            if order > 2:
                self.counter.count_derived(call, order, nodes, self._status_of_order(call, order))

    def _status_of_order(self, call: Call, order: int) -> Status | None:
        """None if an earlier step has dealt with it."""
        if not self.selection.takes_order(call, order):
            return None
        below = call.second_order_status or Status.VERIFIED
        if below is not Status.VERIFIED or not self.may_replay(call.callee, call.site):
            return Status.SURROGATE if below is Status.SURROGATE else Status.SKIPPED
        with self._replaying(call) as on_run:
            verdict = Verifier(self.declarations.intent_of, on_run).verify_order(call, order)
            for fault in verdict.faults:
                self.report(fault, call)
            return status_of(verdict.evidence)[0]
        return Status.SKIPPED

    def _report_for_now(self, call: Call, verdict: Verdict) -> None:
        """So that a crash in a later replay does not lose the finding."""
        for fault in verdict.faults:
            finding, key = self._placed(fault, call, call)
            if not self.declarations.silence(fault.rule, finding, call.callee):
                self._results.provisional[key] = finding.also_at(self._results.provisional.get(key))
                self._monitor.changed()

    def report_provisionally(
        self, source: str, findings: Iterable[tuple[RuntimeRule, Finding]]
    ) -> None:
        """In place of what this source reported before."""
        if not self._options.is_training:
            wanted = () if self._options.only else (parameter_without_gradient.RULE,)
            findings = [(rule, finding) for rule, finding in findings if rule in wanted]
        kept = self._provisional[source] = {}
        for rule, f in findings:
            if not self.declarations.silence(rule, f, None):
                key = (rule.code, f.path, f.line, f.location is None and f.subject)
                kept[key] = f.also_at(kept.get(key))
        self._results.provisional = dict(collections.ChainMap(*self._provisional.values()))

    def report(self, fault: Fault, call: Call, flow: ObservedGradients | None = None) -> None:
        finding, key = self._placed(fault, fault.variant or call, call)
        if fault.variant is not None:
            call, flow = fault.variant, None
        if not self.declarations.silence(fault.rule, finding, fault.culprit or call.callee):
            known = self._results.findings.get(key)
            is_new = fault.fails and (known is None or known.severity is Severity.NOTE)
            if is_new and self._options.repro is not None:
                finding = with_reproducer(finding, fault, call, flow, self._options.repro)
            if known and RETURNED in known.evidence and RETURNED not in finding.evidence:
                # This time it reached a `.grad`.
                finding = finding.also_at(self._results.findings.pop(key))
            self._results.add(key, finding)
            self._monitor.changed()
            # Afterwards, so that a crash while it is sought does not lose the finding.
            if (
                is_new
                and self._options.varies_calls
                and not self._options.is_training
                and is_about(fault, call)
            ):
                self._results.findings[key] = self._with_witness(finding, fault, call)
                self._monitor.changed()

    def _placed(self, fault: Fault, shown: Call, real: Call) -> tuple[Finding, Key]:
        """`shown` is the real call, or the variant of it that has the fault."""
        finding, key = place(fault, shown, self._results.steps, self._options.spares_packages)
        callees = [each for each in (real.callee, fault.culprit) if each and each.is_third_party]
        extent = Extent(frozenset([place_of(real)]), functions=frozenset(map(name_of, callees)))
        return dataclasses.replace(finding, extent=extent), key

    def _with_witness(self, finding: Finding, fault: Fault, call: Call) -> Finding:
        order = 2 if fault.rule is incorrect_second_derivative.RULE else 1
        with self._replaying(call) as on_run:
            verifier = Verifier(self.declarations.intent_of, on_run)
            judge = functools.partial(verifier.verify, second_order=order == 2)
            example = example_of(fault, call, judge, on_run, may_crash=self._options.may_crash)
            return with_witness(finding, call, example, order=order) if example else finding
        return finding


def _is_mismatch(verdict: Verdict) -> bool:
    return any(each.fault is not None for each in verdict.on(FORMULA))
