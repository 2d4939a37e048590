"""Inside a process of a run that `gradlint compare` makes: starts the observer."""

from __future__ import annotations

import atexit
import os
import pickle
from pathlib import Path
from typing import TYPE_CHECKING

from gradlint.core import marks
from gradlint.core.processes import wait_to_be_ended
from gradlint.process.journal import Journal, State
from gradlint.undo.recorder import note_training

if TYPE_CHECKING:
    from gradlint.runtime.compare.plan import Plan


def write_plan(folder: Path, plan: Plan) -> None:
    (folder / marks.COMPARISON).write_bytes(pickle.dumps((plan, os.getpid())))


class _Reporter:
    """Tells the supervisor what this process is doing."""

    def __init__(self, folder: Path, supervisor: int) -> None:
        self._journal, self._supervisor = Journal(folder), supervisor
        self._journal.write_state(State(trains="LOCAL_RANK" in os.environ))

    def training_began(self) -> None:
        note_training()
        self._journal.write_state(State(trains=True))

    def stop(self, refusal: str | None = None) -> None:
        state = State(trains=True, stopped=True, refusal=refusal)
        wait_to_be_ended(self._supervisor, lambda: self._journal.write_state(state))


def start_observer(folder: str) -> None:
    if not os.path.isdir(folder):
        return
    plan, supervisor = pickle.loads(Path(folder, marks.COMPARISON).read_bytes())
    reporter = _Reporter(Path(folder), supervisor)
    try:
        from gradlint.runtime.compare.hooks import install
        from gradlint.runtime.compare.observer import Observer

        observer = Observer(plan, Path(folder), reporter)
        install(observer)
        atexit.register(observer.finish)
    except Exception as error:
        reporter.stop(f"the observer could not start: {type(error).__name__}: {error}")
