"""The trace of one test, and which of its findings count against it."""

from __future__ import annotations

import contextlib
from typing import TypedDict

from gradlint.findings import Finding, Severity
from gradlint.launch.block import trace_block
from gradlint.launch.options import TraceOptions
from gradlint.output import coverage, render
from gradlint.report import Report
from gradlint.runtime.session.mode_order import sink_recorder
from gradlint.runtime.session.usage import watch_usage

_AUTOGRAD_ERRORS = ("GL507", "GL512", "GL513")
_BACKWARD_RAISES = "GL504"
_LOOP_FAULTS = "GL60"
_ONCE = "once_differentiable"
_EXPLICIT_CUTS = ("detach", "no_grad")


class Digest(TypedDict):
    """What the summary needs from a test, as plain values that xdist can send."""

    steps: int
    nodes: dict[str, int]
    functions: dict[str, dict[str, int]]
    resolutions: dict[str, float]
    undecided: dict[str, str]
    has_silenced: bool
    in_gradcheck: list[str]
    ran: list[str]
    remarks: list[str]
    tracer_errors: list[str]


class TracedTest:
    def __init__(self, options: TraceOptions | None, fail_on: Severity, *, strict: bool) -> None:
        """Without `options`, it only notes which Functions the test runs."""
        self._fail_on, self._strict = fail_on, strict
        self._shown: set[tuple[object, ...]] = set()
        self._excused: set[tuple[object, ...]] = set()
        self._settled: set[str] = set()
        with contextlib.ExitStack() as stack:
            self._usage = stack.enter_context(watch_usage())
            self._report = stack.enter_context(trace_block(options)) if options else Report()
            sink_recorder()
            self.stop = stack.pop_all().close

    def failing(self) -> list[Finding]:
        return [
            finding
            for finding in self.unshown()
            if finding.severity.reaches(self._fail_on)
            and _key(finding) not in self._excused
            and (self._strict or not self._may_be_the_point(finding))
        ]

    def excuse(self) -> None:
        """The test was skipped or expected to fail, so its findings so far go to the summary."""
        self._shown.clear()
        self._excused.update(map(_key, self._report.findings))

    def unshown(self) -> list[Finding]:
        return [finding for finding in self._report.findings if _key(finding) not in self._shown]

    def show(self, findings: list[Finding]) -> str:
        self._shown.update(map(_key, findings))
        return render(Report(findings), "full").rstrip()

    def show_undecided(self) -> str:
        """Empty if every custom Function was decided."""
        fresh = {name: why for name, why in self._undecided.items() if name not in self._settled}
        return coverage.unmet_requirement(fresh) if fresh else ""

    def settle_undecided(self) -> None:
        """The test has its outcome, so the Functions so far must not fail its teardown too."""
        self._settled.update(self._undecided)

    @property
    def _undecided(self) -> dict[str, str]:
        undecided: dict[str, str] = self._report.summary.get("undecided_functions", {})
        return undecided

    def digest(self) -> Digest:
        summary, unshown = self._report.summary, self.unshown()
        provoked = {finding.subject for finding in unshown if _was_raised(finding)}
        at_fault = {f.subject for f in self._report.failing() if not _was_raised(f)}
        functions = {}
        for name, counts in summary.get("custom_functions", {}).items():
            functions[name] = dict(counts)
            # An error that the test expected says nothing of the Function's gradient.
            if name.rpartition(".")[2] in provoked - at_fault and "failed" in counts:
                functions[name]["raised"] = functions[name].pop("failed")
        remarks = [finding for finding in unshown if not _was_raised(finding)]
        statuses = ("verified", "failed", "surrogate", "inconclusive", "skipped")
        return Digest(
            steps=summary.get("steps", 0),
            nodes={status: summary.get(status, 0) for status in statuses},
            functions=functions,
            resolutions={
                name: resolution
                for name in functions
                if (resolution := coverage.resolution_of(summary, name)) is not None
            },
            undecided=self._undecided,
            has_silenced=any(coverage.hidden(self._report)),
            in_gradcheck=sorted(self._usage.in_gradcheck),
            ran=sorted(self._usage.elsewhere),
            remarks=render(Report(remarks), "concise").splitlines(),
            tracer_errors=list(summary.get("tracer_errors", ())),
        )

    def _may_be_the_point(self, finding: Finding) -> bool:
        """Tests provoke errors, cut graphs to see that a gradient stays away, and run odd loops."""
        if _was_raised(finding) or finding.code.startswith(_LOOP_FAULTS):
            return True
        if _ONCE in finding.message:
            # No second derivative was lost in silence, if autograd went on to refuse it.
            refusals = [f for f in self._report.findings if _was_raised(f) and _ONCE in f.message]
            return finding.subject in {refusal.subject for refusal in refusals}
        cut = finding.evidence.get("cut")
        return cut is not None and (cut in _EXPLICIT_CUTS or not self._usage.has_trained)


def _was_raised(finding: Finding) -> bool:
    """Whether it explains an exception, which fails the test by itself unless it is expected."""
    is_autograd_error = finding.code in _AUTOGRAD_ERRORS and "exception" in finding.evidence
    return is_autograd_error or finding.code == _BACKWARD_RAISES


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.code, finding.severity, finding.location, finding.subject
