"""`gradlint.trace()` and `gradlint.verify()`: a tracer for a `with` block, or for one call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gradlint.core.monitor import Monitor
from gradlint.core.options import TORCH_MISSING, TraceOptions, has_torch
from gradlint.merging import merge
from gradlint.report import GradientError, Report
from gradlint.results.exit_status import unverified
from gradlint.results.process import Results


class _ReportKeeper(Monitor):
    """Keeps the report current, so that it can be read inside the block too."""

    def __init__(self, results: Results, *, require_verified: bool) -> None:
        self._results = results
        self.report = Report(require_verified=require_verified)
        self.changed()

    def changed(self) -> None:
        report, merged = self.report, merge([self._results])
        report.findings, report.summary = merged.findings, merged.summary
        report.graphs = merged.graphs


@contextlib.contextmanager
def trace_block(options: TraceOptions) -> Iterator[Report]:
    if not has_torch():
        raise ModuleNotFoundError(TORCH_MISSING, name="torch")
    from gradlint.runtime.tracer.tracer import Tracer

    results = Results()
    keeper = _ReportKeeper(results, require_verified=options.require_verified)
    tracer = Tracer(options, results, keeper)
    tracer.start()
    try:
        yield keeper.report
    finally:
        tracer.stop()
        keeper.changed()
    if options.require_verified and unverified(keeper.report.summary):
        keeper.report.raise_for_findings()


def verify_call(
    function: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    reference: Callable[..., Any] | None,
    options: TraceOptions,
) -> Report:
    __tracebackhide__ = True
    if not has_torch():
        raise ModuleNotFoundError(TORCH_MISSING, name="torch")
    from gradlint.output import coverage
    from gradlint.runtime.tracer.one_call import trace_call
    from gradlint.runtime.tracer.tracer import credit_enclosing

    results = trace_call(function, args, kwargs, options, reference=reference)
    report = merge([results])
    report.raise_for_findings()
    if doubts := coverage.doubts(report.summary):
        raise GradientError(doubts, [])
    credit_enclosing(results)
    return report
