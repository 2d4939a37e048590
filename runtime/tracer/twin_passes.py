"""The backward passes of twins, which are checked as the program's are but count as no step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from gradlint.runtime.compiled.pairing import Twins
from gradlint.runtime.record.backward_observer import BackwardObserver
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.tracer.diagnosis import Diagnosis
from gradlint.runtime.tracer.request import Request


@dataclasses.dataclass
class TwinPasses:
    twins: Twins
    diagnosis: Diagnosis
    watching: Callable[[], AbstractContextManager[BackwardObserver]]
    run_watched: Callable[[BackwardObserver, Request, Callable[[], Any]], Any]
    finish: Callable[[BackwardObserver, Request, Exception | None], None]

    def run_due(self, run: Callable[..., Any], real: BackwardObserver, request: Request) -> None:
        """One pass for all the twins whose real calls the pass `real` has reached."""
        if not (due := self.twins.take_due()):
            return
        hosts: dict[Call, Call | None] = {}

        def run_watched(*args: Any) -> Any:
            return self.run_watched(watch, Request(*args), lambda: run(*args))

        with self.twins.inside():
            with self.watching() as watch:
                for twin in due:
                    try:
                        twin.backward(run_watched, keep_graph=request.keep_graph)
                    except (Exception, ReplayRefused):  # Its real call is then checked whole.
                        watch.abandon()
                    else:
                        assert twin.call is not None
                        twin.call.has_twin = True
                    host = hosts.get(twin.call, twin.call) if twin.call else None
                    hosts |= dict.fromkeys(watch.flows.keys() - hosts.keys(), host)
                    due += self.twins.take_due()
            roots = [output for twin in due for output in twin.losses]
            request = dataclasses.replace(request, tensors=roots, grad_tensors=())
            with self.diagnosis.of_twins(real, hosts):
                self.finish(watch, request, None)

    def run_own(self, request: Request, run: Callable[[], Any]) -> Any:
        """A pass by which a twin does what its transform does."""
        if request.accumulate_grad:
            raise ReplayRefused("it calls backward")
        with self.watching() as watch:
            result = self.run_watched(watch, request, run)
        self.twins.note_pass()
        self.finish(watch, request, None)
        return result
