"""Runs one of the two programs under observation, as often as the comparison needs."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gradlint.compare.revision import Checkout
from gradlint.core import marks
from gradlint.core.names import quoted
from gradlint.core.processes import death
from gradlint.process.compared import write_plan
from gradlint.process.program import Program
from gradlint.process.supervisor import Ending, TraceOutcome, supervise_and_undo
from gradlint.results.undone import Undone
from gradlint.runtime.compare.plan import Plan
from gradlint.runtime.compare.recording import Recording


class Incomparable(Exception):
    """The comparison cannot go on. The message says why, as a clause."""


class ObserverFailed(Exception):
    """A fault of gradlint's own, inside a run."""


@dataclass
class Runner:
    role: str
    """The word for it: reference or candidate."""
    program: Program
    scratch: Path
    undone: Undone
    """Collects what was done about the files of every run."""
    checkout: Checkout | None = None
    """Where it runs, if not in the work tree."""
    runs: int = 0
    failure: str | None = None
    """How a run failed that had still recorded some steps."""

    def run(self, plan: Plan) -> Recording:
        """Only the first run keeps the program's output, since the others would repeat it."""
        folder = Path(tempfile.mkdtemp(prefix=f"{self.role}-", dir=self.scratch))
        self.runs += 1
        outcome = self._launch(plan, folder)
        self._note_undone(outcome.undone)
        if refusal := next((state.refusal for state in outcome.states if state.refusal), None):
            raise ObserverFailed(refusal)
        if outcome.ending is Ending.INTERRUPTED:
            raise Incomparable("the run was interrupted")
        recording = Recording(folder)
        if errors := [error for log in recording.logs.values() for error in log.errors]:
            raise ObserverFailed(f"gradlint failed while it followed the {self.role}: {errors[0]}")
        problem = next(self._problems(outcome, recording), None)
        if problem and (not recording.steps or recording.has_unrelated_processes):
            raise Incomparable(problem)
        self.failure = self.failure or problem
        return recording

    def _launch(self, plan: Plan, folder: Path) -> TraceOutcome:
        write_plan(folder, plan)
        directory = self.checkout.directory if self.checkout else None
        if self.checkout:
            marks.write_checkout(str(folder), str(self.checkout.work_tree), str(self.checkout.root))
        return supervise_and_undo(
            self.program.command, folder, directory=directory, is_quiet=self.runs > 1
        )

    def _problems(self, outcome: TraceOutcome, recording: Recording) -> Iterator[str]:
        if recording.has_unrelated_processes:
            yield f"the {self.role} trains in several processes that are not the ranks of one job"
        if outcome.status != 0:
            yield f"the {self.role} {death(outcome.status)}"
        if outcome.untraced:
            yield f"{quoted(outcome.untraced)} used torch, but could not be followed"
        if not (recording.steps or recording.first.passes):
            yield f"the {self.role} ran no backward pass"

    def _note_undone(self, undone: Undone) -> None:
        self.undone.restored = sorted({*self.undone.restored, *undone.restored})
        self.undone.removed = sorted({*self.undone.removed, *undone.removed})
        self.undone.left |= undone.left
        self.undone.backups = self.undone.backups or undone.backups
