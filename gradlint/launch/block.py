"""`gradlint.trace()`: a tracer for the length of a `with` block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gradlint.launch.monitor import Monitor
from gradlint.launch.options import TORCH_MISSING, TraceOptions, has_torch
from gradlint.report import Report
from gradlint.results.merging import merge
from gradlint.results.process import Results


class _ReportKeeper(Monitor):
    """Keeps the report current, so that it can be read inside the block too."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self.report = merge([results])

    def changed(self) -> None:
        vars(self.report).update(vars(merge([self._results])))


@contextlib.contextmanager
def trace_block(options: TraceOptions) -> Iterator[Report]:
    if not has_torch():
        raise ModuleNotFoundError(TORCH_MISSING, name="torch")
    from gradlint.runtime.session.tracer import Tracer

    results = Results()
    keeper = _ReportKeeper(results)
    tracer = Tracer(options, results, keeper)
    tracer.start()
    try:
        yield keeper.report
    finally:
        tracer.stop()
        keeper.changed()
