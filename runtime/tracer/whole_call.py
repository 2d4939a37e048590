"""After the trace of one call: checks it as a whole, for cuts and against a reference."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence

from gradlint.core.options import TraceOptions
from gradlint.results.evidence import EXPLORE, Answer, Entry, note_entry
from gradlint.results.process import Results
from gradlint.results.status import NodeGroup, Status
from gradlint.runtime.evidence import REFERENCE, Evidence, Verdict, undecided
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.replay.arguments import Arguments, call_with
from gradlint.runtime.replay.isolation import leaving_no_trace
from gradlint.runtime.replay.replay import UNRUNNABLE, ReplayError
from gradlint.runtime.reporting.graph_summary import place_of_unowned
from gradlint.runtime.reporting.placing import place
from gradlint.runtime.reporting.witness import with_witness
from gradlint.runtime.search.smallest_example import example_of
from gradlint.runtime.search.vary.budget import Budget
from gradlint.runtime.search.vary.explorer import SECONDS, Explorer, Reach
from gradlint.runtime.search.vary.native import runs_native_code
from gradlint.runtime.search.vary.trials import Judge, Trials
from gradlint.runtime.source.declarations import Declarations, qualified_names
from gradlint.runtime.verify import whole_cuts as cuts
from gradlint.runtime.verify.reference import Reference, ReferenceRaised


class WholeCall:
    def __init__(self, recorded: Call, options: TraceOptions, results: Results) -> None:
        self._recorded, self._options, self._results = recorded, options, results
        self._declarations = Declarations(options)

    def check(self, reference: Callee | None) -> None:
        recorded, results = self._recorded, self._results
        has_failed = Status.FAILED in results.statuses
        may_be_cut = recorded.callee.kind is not Kind.FUNCTION and not has_failed
        may_be_cut = may_be_cut and bool(recorded.differentiable)
        if reference is None and not may_be_cut:
            return
        if recorded.skip_reason is not None:
            self._note([undecided(recorded.skip_reason)], recorded)
            return
        try:
            call = call_with(recorded, Arguments.of(recorded), self._on_run)
            if may_be_cut and call.outputs:
                self._note(self._for_cuts(call).evidence, call, self._for_cuts)
            if reference is not None:
                rtol = self._declarations.intent_of(call.callee).rtol
                self._against(call, Reference(reference, self._on_run, rtol))
        except UNRUNNABLE as error:
            reason = error.reason if isinstance(error, ReplayError) else str(error)
            self._note([undecided(reason)], recorded)

    def _for_cuts(self, call: Call) -> Verdict:
        has_surrogates = Status.SURROGATE in self._results.statuses
        with leaving_no_trace(call):
            return Verdict(cuts.evidence_of(call, self._on_run, has_surrogates=has_surrogates))

    def _on_run(self) -> float:
        return time.monotonic() + self._options.replay_timeout

    def _against(self, call: Call, reference: Reference) -> None:
        def judge(variant: Call) -> Verdict:
            try:
                return reference.judge(variant)
            except (ReferenceRaised, *UNRUNNABLE) as error:
                return Verdict.of(undecided(str(error)))

        try:
            verdict = reference.judge(call)
        except ReferenceRaised as error:
            message = f"the reference must take the same arguments in float64, but raised {error}"
            raise ValueError(message) from error.__cause__
        evidence = list(verdict.evidence)
        if self._options.explore and verdict.status is Status.VERIFIED:
            reach = Reach.SAME_MEMORY if runs_native_code(call, self._on_run) else Reach.EVERYTHING
            trials = Trials(call, judge, Budget(SECONDS, self._on_run))
            varied = [e for e in Explorer(trials, reach).explore() if e.check == EXPLORE]
            evidence += [dataclasses.replace(e, check=f"{REFERENCE} on variants") for e in varied]
        entries = self._results.evidence.setdefault(qualified_names(call.callee)[0], {})
        for each in evidence:
            name = None if each.index is None else call.input_name(each.index)
            reason = each.fault.message if each.fault else each.reason
            note_entry(entries, (each.check, name), Entry(each.answer, each.resolution, reason))
        self._note(evidence, call, judge, reference.callee)

    def _note(
        self,
        evidence: Sequence[Evidence],
        call: Call,
        judge: Judge | None = None,
        reference: Callee | None = None,
    ) -> None:
        results = self._results
        # The first fault stands: a wrong output makes its gradients wrong too.
        for fault in Verdict(evidence).faults[:1]:
            at_fault = fault.variant or call
            finding, key = place(fault, at_fault, results.steps, self._options.spares_packages)
            if self._declarations.silence(fault.rule, finding, call.callee):
                continue
            if (
                fault.fails
                and judge
                and (example := example_of(fault, at_fault, judge, self._on_run))
            ):
                finding = with_witness(finding, at_fault, example, reference=reference)
            results.add(key, finding)
        doubts = [each.reason for each in evidence if each.answer is Answer.UNDECIDED]
        if doubts:
            name = call.callee.name
            results.count(
                place_of_unowned(name), NodeGroup(Status.INCONCLUSIVE, name, doubts[0]), 1
            )
