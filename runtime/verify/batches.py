"""Seeks the cheap proofs of built-in calls in batches, which share their reads of the device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

import torch

from gradlint.runtime.evidence import Verdict
from gradlint.runtime.numerics.readings import Task, run_together
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.skip_reasons import ReplayRefused
from gradlint.runtime.replay.relocation import device_to_leave
from gradlint.runtime.verify.checks import direct, first_call
from gradlint.runtime.verify.previous_verdicts import PreviousVerdicts

_MOST_CALLS = 64
_SMALL_CALL = 1 << 20
_OBSTACLES = (ReplayRefused, ValuesLost, MemoryError, torch.OutOfMemoryError)
"""The full check meets them again, and says so."""
_Replaying = Callable[[Call], contextlib.AbstractContextManager[Callable[[], float]]]


class Batches:
    def __init__(
        self,
        previous_verdicts: PreviousVerdicts,
        may_replay: Callable[[Call], bool],
        replaying: _Replaying,
    ) -> None:
        self._previous_verdicts, self._may_replay, self._replaying = (
            previous_verdicts,
            may_replay,
            replaying,
        )
        self._needs_random: dict[Hashable, bool | None] = {}
        self.proofs: dict[Call, Verdict | None] = {}
        """The verdicts of the current batch. None for a call that was tried, and needs the full
        check."""

    def ahead_of(
        self, calls: Iterable[Call], flows: Mapping[Call, ObservedGradients]
    ) -> Iterator[Call]:
        """The same calls, each once its batch has been tried."""
        for batch in _split(calls):
            self.proofs = {}
            if tasks := self._tasks(batch, flows):
                with self._replaying(next(iter(tasks))), contextlib.suppress(*_OBSTACLES):
                    self.proofs = run_together(tasks)
            yield from batch
        self.proofs = {}

    def proofs_of(self, flows: Mapping[Call, ObservedGradients]) -> dict[Call, Verdict | None]:
        return run_together(self._tasks(flows, flows))

    def _tasks(
        self, batch: Iterable[Call], flows: Mapping[Call, ObservedGradients]
    ) -> dict[Call, Task[Verdict | None]]:
        tasks, seen = {}, set()
        for call in batch:
            flow = flows[call]
            is_ready = flow.is_kept and flow.nodes and not (flow.is_unfinished or call.skip_reason)
            if not (is_ready and direct.applies(call, flow) and self._may_replay(call)):
                continue
            if flow.creates_graph or device_to_leave(call) is not None:
                continue
            guard = functools.partial(self._guard, call)
            has_previous_verdict = (
                call.signature in seen or self._previous_verdicts.of(call) is not None
            )
            seen.add(call.signature)
            if direct.is_routine(call, has_previous_verdict=has_previous_verdict):
                tasks[call] = _or_none(direct.prove(call, flow, guard, self._needs_random))
            elif first_call.applies(call):
                tasks[call] = _or_none(first_call.prove(call, flow, guard))
        return tasks

    @contextlib.contextmanager
    def _guard(self, call: Call) -> Iterator[Callable[[], float]]:
        """The time budget may run out in the middle of a batch."""
        if not self._may_replay(call):
            raise ReplayRefused
        with self._replaying(call) as on_run, contextlib.suppress(*_OBSTACLES):
            yield on_run


def _or_none(task: Task[Verdict | None]) -> Task[Verdict | None]:
    try:
        return (yield from task)
    except _OBSTACLES:
        return None


def _split(calls: Iterable[Call]) -> Iterator[list[Call]]:
    """A batch keeps its records until its end, so a far larger call waits for the next one.

    A custom call ends its batch, so that later calls do not spend the time budget before its turn.
    """
    batch: list[Call] = []
    largest = 0
    for call in calls:
        size = call.size
        if len(batch) == _MOST_CALLS or (batch and (size > largest or batch[-1].callee.is_custom)):
            yield batch
            batch = []
        if not batch:
            largest = max(2 * size, _SMALL_CALL)
        batch.append(call)
    if batch:
        yield batch
