"""The result of a pass: its findings and its summary."""

from __future__ import annotations

from gradlint.core.findings import Finding, Severity
from gradlint.output import coverage, render
from gradlint.results.exit_status import unverified
from gradlint.results.report_data import JSON_VERSION, ReportData

__all__ = ["JSON_VERSION", "GradientError", "Report"]


class GradientError(AssertionError):
    """Raised by `Report.raise_for_findings`. An undecided Function adds no finding to it."""

    def __init__(self, message: str, findings: list[Finding]) -> None:
        super().__init__(message)
        self.findings = findings


class Report(ReportData):
    def raise_for_findings(
        self, fail_on: Severity | str = Severity.WARNING, *, require_verified: bool | None = None
    ) -> None:
        """Raise `GradientError` if any finding is at least as severe as `fail_on`.

        A fault of gradlint's own raises it too. So does, with `require_verified`, which by default
        is the trace's, a custom Function that is undecided or an undeclared surrogate.
        """
        failing = self.failing(fail_on)
        message = render(Report(failing, self.summary), "full")
        is_required = self.require_verified if require_verified is None else require_verified
        message += "".join(f"{line}\n" for line in coverage.tracer_errors(self.summary))
        if is_required and (functions := unverified(self.summary)):
            message += coverage.unverified_list(functions)
        if message:
            raise GradientError(message, failing)

    def _repr_html_(self) -> str:
        """What a notebook shows: the visual report, in a frame of its own."""
        from gradlint.output.html import framed  # Slow to import, and seldom needed.

        return framed(self)
