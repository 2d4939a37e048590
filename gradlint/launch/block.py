"""`gradlint.trace()`: a tracer for the length of a `with` block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gradlint.launch.ledger import Ledger, merge
from gradlint.launch.monitor import Monitor
from gradlint.launch.options import TORCH_MISSING, TraceOptions, has_torch
from gradlint.report import Report


class _ReportKeeper(Monitor):
    """Keeps the report current, so that it can be read inside the block too."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.report = merge([ledger])

    def changed(self) -> None:
        vars(self.report).update(vars(merge([self._ledger])))


@contextlib.contextmanager
def trace_block(options: TraceOptions) -> Iterator[Report]:
    if not has_torch():
        raise ModuleNotFoundError(TORCH_MISSING, name="torch")
    from gradlint.runtime.tracer import Tracer

    ledger = Ledger()
    keeper = _ReportKeeper(ledger)
    tracer = Tracer(options, ledger, keeper)
    tracer.start()
    try:
        yield keeper.report
    finally:
        tracer.stop()
        keeper.changed()
