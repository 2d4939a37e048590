"""Takes the inputs that tests give to `gradcheck`, once for each custom Function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from gradlint.core.options import TraceOptions
from gradlint.results.process import Results
from gradlint.results.status import Status
from gradlint.results.undecided import undecided_functions
from gradlint.runtime.record.call import CallKind
from gradlint.runtime.sites import IS_OWN_ERROR
from gradlint.runtime.tracer.one_call import trace_call
from gradlint.runtime.verify.cap import CallCap

_MOST_TRIES = 3
"""For a Function that the first inputs leave undecided."""


class Gradchecks:
    def __init__(self) -> None:
        self._cap, self._tries = CallCap(1), CallCap(_MOST_TRIES)
        self.doubts: dict[str, str] = {}
        """Why the last try left a Function undecided."""

    def trace(
        self, function: Callable[..., Any], args: Any, names: set[str], options: TraceOptions
    ) -> Results | None:
        """`names` are the Functions that a passed `gradcheck` of this call ran."""
        unique = CallKind(shapes=(object(),))
        wanted = [n for n in names if not self._cap.is_full(n) and self._tries.take(n, unique)]
        if not wanted:
            return None
        # Built-in ops have just been checked, by the test.
        options = dataclasses.replace(options, only=options.only or ("custom",))
        try:
            results = trace_call(function, args, None, options, cap=self._cap)
        except Exception as error:
            if hasattr(error, IS_OWN_ERROR):
                raise
            return None  # Copies of its arguments do not suit it, and the test is not to blame.
        self._set_aside_undecided(results)
        return results

    def _set_aside_undecided(self, results: Results) -> None:
        """The call was gradlint's own idea, so a doubt only makes room for the next one."""
        undecided = undecided_functions(results, [results])
        self.doubts |= undecided
        for name in undecided.keys() & results.functions.keys():
            del results.functions[name]
            results.evidence.pop(name, None)
            self._cap.forget(name)
        for group in list(results.nodes):
            if group.status in (Status.INCONCLUSIVE, Status.SKIPPED):
                del results.nodes[group]
        results.unrecorded.clear()

    def settle(self, refunded: set[str]) -> None:
        self._cap.settle(refunded)
        self._tries.settle(refunded)
