"""The trace of one test, and which of its findings count against it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from gradlint.core.findings import Finding
from gradlint.core.monitor import Monitor
from gradlint.merging import merge
from gradlint.output import coverage, render
from gradlint.pytest_plugin import digest, excuses
from gradlint.pytest_plugin.choices import Choices
from gradlint.pytest_plugin.markers import Marks
from gradlint.report import Report
from gradlint.results.coverage import counted_once
from gradlint.results.exit_status import unverified
from gradlint.results.process import Results
from gradlint.results.status import Status
from gradlint.runtime.hooks.mode_order import sink_recorder
from gradlint.runtime.hooks.usage import watch_usage
from gradlint.runtime.tracer.gradchecks import Gradchecks
from gradlint.runtime.tracer.tracer import Tracer
from gradlint.runtime.verify.cap import CallCap

_Key = tuple[object, ...]
_NOT_TAKEN = "that `gradcheck` did not pass, or was not traced"


class TracedTest:
    def __init__(
        self, choices: Choices, marks: Marks | None, cap: CallCap, gradchecks: Gradchecks
    ) -> None:
        """Without `marks`, it only notes which Functions the test runs."""
        self._choices, self._marks = choices, marks or Marks()
        self._cap, self._gradchecks = cap, gradchecks
        self._fail_on = choices.threshold(choices.options.root or ".")
        self._shown: set[_Key] = set()
        self._excused: set[_Key] = set()
        self._settled: set[str] = set()
        self._own, self._from_gradchecks = Results(), list[Results]()
        self._report = Report()
        with contextlib.ExitStack() as stack:
            self._usage = stack.enter_context(watch_usage(self._after_gradcheck if marks else None))
            if marks is not None:
                tracer = Tracer(choices.options, self._own, Monitor(), cap)
                tracer.start()
                stack.callback(tracer.stop)
                sink_recorder()
            self.stop = stack.pop_all().close

    def _after_gradcheck(self, function: Callable[..., Any], args: Any, names: set[str]) -> None:
        wanted = {name for name in names if not self._cap.is_full(name)}
        if results := self._gradchecks.trace(function, args, wanted, self._choices.options):
            self._from_gradchecks.append(results)

    def catch_up(self) -> None:
        """Read what the phase of the test that has just ended found."""
        unrecorded = self._own.unrecorded
        for key in [key for key in unrecorded if self._cap.is_full(key[0])]:
            del unrecorded[key]
        self._report = merge([self._own, *self._from_gradchecks])

    def _candidates(self) -> list[Finding]:
        """The findings that neither a marker nor the baseline covers."""
        findings = [f for f in self._report.findings if not self._marks.cover(f)]
        return self._choices.baseline.new_among(findings) if self._choices.baseline else findings

    def counting(self) -> list[Finding]:
        """The findings that belong in a report or a baseline."""
        findings, has_trained = self._report.findings, self._usage.has_trained
        return [
            finding
            for finding in self._candidates()
            if _key(finding) not in self._excused
            and (
                self._choices.strict
                or not excuses.may_be_the_point(finding, findings, has_trained=has_trained)
            )
        ]

    def failing(self) -> list[Finding]:
        return [
            finding
            for finding in ([] if self._choices.new_baseline else self.counting())
            if finding.severity.reaches(self._fail_on) and _key(finding) not in self._shown
        ]

    def excuse(self) -> None:
        """The test was skipped or expected to fail, so its findings so far go to the summary."""
        self._shown.clear()
        self._excused.update(map(_key, self._report.findings))

    def unshown(self) -> list[Finding]:
        return [finding for finding in self._candidates() if _key(finding) not in self._shown]

    def show(self, findings: list[Finding]) -> str:
        self._shown.update(map(_key, findings))
        return render(Report(findings), "full").rstrip()

    def show_unmet(self) -> str:
        unmet = self._marks.unmet(self._report.findings)
        return f"gradlint did not find {', '.join(unmet)}, which the marker expects" * bool(unmet)

    def show_undecided(self) -> str:
        """Empty if every custom Function was verified, failed or declared."""
        functions = unverified(self._report.summary)
        fresh = {name: why for name, why in functions.items() if name not in self._settled}
        return coverage.unverified_list(fresh) if fresh else ""

    def settle_undecided(self) -> None:
        """The test has its outcome, so the Functions so far must not fail its teardown too."""
        self._settled.update(unverified(self._report.summary))

    def settle_caps(self) -> None:
        """A fault that is not yet known fails every test that has it, whichever comes first."""
        baseline, failing = self._choices.baseline, self._report.failing()
        is_new = bool(baseline.new_among(failing) if baseline else failing)
        counts = self._report.summary["custom_functions"]
        failed = {name for name in counts if is_new and counts[name].get("failed")}
        self._cap.settle(failed)
        self._gradchecks.settle(failed)

    def counts(self) -> Results:
        """All that the test traced, without its findings."""
        total = Results()
        for results in (self._own, *self._from_gradchecks):
            total.absorb(results)
        return dataclasses.replace(total, graph=self._own.graph, findings={}, provisional={})

    def digest(self, test: str) -> digest.Digest:
        report, unshown = self._report, self.unshown()
        summary, functions = counted_once(report.summary), digest.function_counts(report, unshown)
        remarks = [finding for finding in unshown if not excuses.was_raised(finding)]
        uncovered = sum(not self._marks.cover(finding) for finding in report.findings)
        return digest.Digest(
            test=test,
            steps=self._own.steps + len(self._from_gradchecks),
            nodes={status.value: summary[status.value] for status in Status},
            functions=functions,
            capped=dict(+self._own.capped),
            resolutions={
                name: resolution
                for name in functions
                if (resolution := coverage.resolution_of(summary, name)) is not None
            },
            undecided=summary["undecided_functions"],
            faults=digest.faults(report),
            has_silenced=any(coverage.hidden(report)),
            baselined=uncovered - len(self._candidates()),
            matches={
                pattern: pattern not in summary["unmatched_only"]
                for pattern in self._own.only_matches
            },
            in_gradcheck={
                name: self._gradchecks.doubts.get(name, _NOT_TAKEN)
                for name in self._usage.in_gradcheck
            },
            ran=sorted(self._usage.elsewhere),
            remarks=render(Report(remarks), "concise").splitlines(),
            tracer_errors=list(summary["tracer_errors"]),
        )


def _key(finding: Finding) -> _Key:
    return finding.code, finding.severity, finding.location, finding.subject
