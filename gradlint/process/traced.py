"""Inside a process of a traced run: runs a tracer, and keeps the journal."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import sys
import time
from pathlib import Path

from gradlint.core.monitor import Monitor
from gradlint.core.options import MOST_PASSES, UnsupportedTorch
from gradlint.core.processes import wait_to_be_ended
from gradlint.process.journal import Journal, State
from gradlint.results.process import Results
from gradlint.undo.recorder import note_training

_GRACE_SECONDS = 5.0
"""Time for a replay to notice its own deadline, before the supervisor ends the process."""


class _JournalKeeper(Monitor):
    stops_program = True

    def __init__(self, journal: Journal, results: Results) -> None:
        self._plan, self._supervisor = journal.read_plan()
        # After `exec`, the count of steps goes on from where the process had got to.
        self._earlier_steps = journal.steps_before_exec()
        start_step = max(1, self._plan.start_step - self._earlier_steps)
        self.options = dataclasses.replace(self._plan, start_step=start_step)
        self._journal, self._results = journal, results
        self._state = State(trains="LOCAL_RANK" in os.environ)
        self._saved_at = 0.0
        self._save_state()

    @property
    def _steps(self) -> int:
        return self._earlier_steps + self._results.steps

    def start_afresh(self) -> None:
        """In a forked child, whose parent's results are not its own."""
        vars(self._results).update(vars(Results(torch_version=self._results.torch_version)))
        self._state = State()

    def refuse(self, reason: str) -> None:
        self._state.refusal = reason
        wait_to_be_ended(self._supervisor, self._save_state)

    def replaying(self, subject: str, path: str | None, line: int | None) -> None:
        if time.monotonic() - self._saved_at > 1.0:
            self.changed()
        self._state.replaying, self._state.trains = (subject, path, line), True

    def expect_progress_within(self, seconds: float) -> None:
        self._state.deadline = time.time() + seconds + _GRACE_SECONDS
        self._save_state()

    def idle(self) -> None:
        self._state.replaying = self._state.deadline = None
        self._save_state()

    def changed(self) -> None:
        distributed = sys.modules["torch"].distributed
        if distributed.is_available() and distributed.is_initialized():
            self._results.rank = distributed.get_rank()
        self._saved_at = time.monotonic()
        # A process that outlives the run finds the folder gone.
        with contextlib.suppress(FileNotFoundError):
            self._journal.write_results(dataclasses.replace(self._results, steps=self._steps))

    def may_go_on(self, updates: int) -> bool:
        plan = self._plan
        if plan.updates is None or not self._results.optimisers:
            return plan.ends_after(self._steps)
        return updates >= plan.updates or self._steps >= plan.start_step - 1 + MOST_PASSES

    def step_finished(self, updates: int) -> None:
        note_training()
        if self.may_go_on(updates):
            self._state.stopped = True
            wait_to_be_ended(self._supervisor, self._save_state)

    def _save_state(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._journal.write_state(self._state)


def start_tracer(folder: str) -> None:
    if not os.path.isdir(folder):
        return
    results = Results()
    keeper = _JournalKeeper(Journal(Path(folder)), results)
    try:
        from gradlint.runtime.tracer.tracer import Tracer

        Tracer(keeper.options, results, keeper).start()
    except UnsupportedTorch as error:
        keeper.refuse(str(error))
    except Exception as error:
        keeper.refuse(f"the tracer could not start: {type(error).__name__}: {error}")
    if keeper.options.watch:
        atexit.register(keeper.changed)  # Watched steps are saved only now and then.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=keeper.start_afresh)
