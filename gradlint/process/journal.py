"""The files through which traced processes report, and which outlive a crash."""

from __future__ import annotations

import json
import os
import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path

from gradlint.core import marks
from gradlint.core.options import TraceOptions
from gradlint.results.process import Results

_STATE_BYTES = 4096


@dataclass
class State:
    """What a traced process is doing now."""

    replaying: tuple[str, str | None, int | None] | None = None
    """The subject, path and line of the call."""
    deadline: float | None = None
    """The time after which the replay counts as hung."""
    trains: bool = False
    """The process has run a backward pass, or is a rank that is expected to."""
    stopped: bool = False
    """The process has done its `--steps`, and waits to be ended."""
    refusal: str | None = None
    """Why it cannot be traced."""


@dataclass
class Journal:
    folder: Path
    _state_files: dict[int, int] = field(default_factory=dict)
    _opened: int = field(default_factory=time.time_ns)
    """Tells apart the programs that have had one process id, as after `exec`."""

    def write_plan(self, options: TraceOptions) -> None:
        (self.folder / marks.PLAN).write_bytes(pickle.dumps((options, os.getpid())))

    def read_plan(self) -> tuple[TraceOptions, int]:
        """The options, and the supervisor's process id."""
        plan: tuple[TraceOptions, int] = pickle.loads((self.folder / marks.PLAN).read_bytes())
        return plan

    def write_results(self, results: Results) -> None:
        draft = self.folder / f"{os.getpid()}-{self._opened}.draft"
        draft.write_bytes(pickle.dumps(results))
        draft.replace(draft.with_suffix(".results"))

    def read_processes(self, pid: int | None = None) -> list[Results]:
        paths = sorted(self.folder.glob(f"{pid or '*'}-*.results"))
        return [pickle.loads(path.read_bytes()) for path in paths]

    def steps_before_exec(self) -> int:
        earlier = self.read_processes(os.getpid()) if marks.was_replaced(str(self.folder)) else []
        return max((results.steps for results in earlier), default=0)

    def write_state(self, state: State) -> None:
        """One write of a fixed size, since it happens for every run of every replay."""
        pid = os.getpid()
        if pid not in self._state_files:
            self._state_files[pid] = os.open(self.folder / f"{pid}.state", os.O_WRONLY | os.O_CREAT)
        os.lseek(self._state_files[pid], 0, os.SEEK_SET)
        os.write(self._state_files[pid], json.dumps(vars(state)).encode().ljust(_STATE_BYTES))

    def read_states(self) -> dict[int, State]:
        states = {}
        for path in self.folder.glob("*.state"):
            try:
                states[int(path.stem)] = State(**json.loads(path.read_bytes()))
            except FileNotFoundError:  # Its process has replaced itself.
                continue
            except ValueError:  # Caught in the middle of a write, so it is at work.
                states[int(path.stem)] = State(trains=True)
        return states
