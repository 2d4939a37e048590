"""Shares the modules and their Functions among the workers."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from gradlint.config import ConfigError, settings_for
from gradlint.core.options import TraceOptions
from gradlint.core.processes import caught_signals, marked
from gradlint.core.progress import Bar
from gradlint.discover import resources
from gradlint.discover.harvesting import harvest
from gradlint.discover.hosts import Hosts, ImportFailed
from gradlint.discover.inventory import Case, PackageOutcome, cases_of, unlisted
from gradlint.discover.messages import Examine, List, Listing, WorkerSetting
from gradlint.discover.survey import Survey
from gradlint.discover.targets import configured_at
from gradlint.discover.worker import Crashed, Refused, Stopped, WorkerLimits, WorkerLost
from gradlint.results.examination import Examination
from gradlint.results.undone import Undone
from gradlint.undo.guardian import Guardian, end_writers

_SHARE_FOR_SEARCH = 0.85
"""The share of the time limit that the search may use. The rest lets the last check finish."""
_INTERRUPTED = "the run was interrupted"

_Task = Callable[[], Callable[[], None]]
"""Runs in a thread, and returns what the main thread is to do with its result."""


class CannotStart(Exception):
    """torch or the device does not work."""


@dataclass(frozen=True)
class Plan:
    options_for: Callable[[str], TraceOptions]
    """By the path of a module."""
    seed: int
    timeout: float
    import_timeout: float
    device: str | None
    jobs: int | None
    max_memory: float | None
    """In GiB."""
    calls_from: Sequence[str]
    calls_folder: str
    warn: Callable[[str], None]


def run_all(surveys: Sequence[Survey], plan: Plan) -> PackageOutcome:
    jobs = plan.jobs or resources.default_jobs()
    memory = int((plan.max_memory or 0) * resources.GIB) or resources.default_memory(jobs)
    scratch = tempfile.TemporaryDirectory(prefix="gradlint-", ignore_cleanup_errors=True)
    with scratch as folder, caught_signals() as received, contextlib.closing(Bar()) as bar:
        run = WorkerLimits(folder, memory, plan.import_timeout, threading.Event())
        hosts = Hosts(run, [each.source for each in surveys], plan.seed)
        schedule = _Schedule(surveys, plan, hosts, jobs)
        guardian = Guardian(folder)
        try:
            for path in plan.calls_from:
                if not received and (problem := harvest(path, plan.calls_folder, folder)):
                    plan.warn(problem)
            with ThreadPoolExecutor(jobs) as threads:
                try:
                    schedule.work(threads, received, bar)
                finally:
                    run.stop.set()
        finally:
            hosts.close()
            end_writers(marked(folder), folder)
            undone = guardian.undo()
        return schedule.outcome(undone, is_interrupted=bool(received))


class _Schedule:
    def __init__(self, surveys: Sequence[Survey], plan: Plan, hosts: Hosts, jobs: int) -> None:
        self._plan, self._hosts, self._jobs = plan, hosts, jobs
        self._unopened = {each.source.path: each for each in surveys}
        self._tasks = collections.deque[_Task]([self._start] if surveys else [])
        self._setting: WorkerSetting | None = None
        self._cases: dict[str, Case] = {}
        self._absent: list[Case] = []
        self._waiting = collections.Counter[str]()

    def work(self, threads: ThreadPoolExecutor, received: list[int], bar: Bar) -> None:
        running: set[Future[Callable[[], None]]] = set()
        while (self._tasks or running) and not received:
            while self._tasks and len(running) < self._jobs:
                running.add(threads.submit(self._tasks.popleft()))
            finished, running = wait(running, 0.1, FIRST_COMPLETED)
            for future in finished:
                future.result()()
            ahead = sum(len(unlisted(each, "")) for each in self._unopened.values())
            total = len(self._cases) + ahead
            bar.draw("Testing", len(self._cases) - self._waiting.total(), total, "Functions")

    def outcome(self, undone: Undone, *, is_interrupted: bool) -> PackageOutcome:
        unopened = [c for each in self._unopened.values() for c in unlisted(each, _INTERRUPTED)]
        # Another module's import may have made what its own did not.
        made = {case.listed.definition for case in self._cases.values()}
        absent = {c.key: c for c in (*self._absent, *unopened) if c.listed.definition not in made}
        cases = absent | self._cases
        return PackageOutcome(
            [cases[key] for key in sorted(cases)], self._setting, is_interrupted, undone
        )

    def _start(self) -> Callable[[], None]:
        try:
            self._setting = self._hosts.start(self._plan.device)
        except (WorkerLost, Refused) as error:
            if isinstance(error, Refused) and error.raised.is_usage:
                raise CannotStart(str(error)) from error
            verb = "raised " * isinstance(error, Refused)
            raise CannotStart(f"starting torch {verb}{error}") from error
        if self._setting.device != "cpu" and not self._plan.jobs:
            self._jobs = min(self._jobs, resources.MOST_ON_A_GPU)
        tasks = [functools.partial(self._open, each) for each in self._unopened.values()]
        return lambda: self._tasks.extend(tasks)

    def _open(self, survey: Survey) -> Callable[[], None]:
        if survey.refusal:
            return lambda: self._opened(survey, [], unlisted(survey, str(survey.refusal)))
        request = List(survey.source.module, survey.is_whole, tuple(survey.attributes))
        try:
            with contextlib.closing(self._hosts.worker_for(survey.source, rehearses=False)) as one:
                listing: Listing = one.ask(request, self._plan.import_timeout)
        except (ImportFailed, WorkerLost, Refused) as error:
            is_import = isinstance(error, ImportFailed)
            reason = str(error) if is_import else f"its module could not be searched: {error}"
            return lambda: self._opened(survey, [], unlisted(survey, reason))
        return lambda: self._opened(survey, *cases_of(survey, listing))

    def _opened(self, survey: Survey, present: list[Case], absent: list[Case]) -> None:
        path = survey.source.path
        del self._unopened[path]
        self._absent += absent
        for case in reversed(present):
            if self._cases.setdefault(case.key, case) is case:
                case.examination = Examination(reason=_INTERRUPTED)
                self._waiting[path] += 1
                # Before other modules, so that few hosts are alive at a time.
                self._tasks.appendleft(functools.partial(self._examine, survey, case))
        if not self._waiting[path]:
            self._hosts.release(survey.source)

    def _examine(self, survey: Survey, case: Case) -> Callable[[], None]:
        intent = settings_for(configured_at(survey.source.path)).intent_for(case.listed.name)
        searches = not (intent.examples or intent.no_replay)
        try:
            case.examination, case.was_searched = self._examination(survey, case), searches
        except ImportFailed as error:
            case.examination = Examination(reason=str(error))
        except WorkerLost as error:
            case.examination, case.was_searched = Examination(reason=f"it {error}"), searches
        except Refused as error:
            case.examination = _after(error)
        except Stopped:
            pass
        return lambda: self._examined(survey)

    def _examination(self, survey: Survey, case: Case) -> Examination:
        options, left = self._plan.options_for(survey.source.path), self._plan.timeout
        try:
            return self._ask(survey, case, options, left)
        except Crashed as crash:
            # Native code may die at a size that was only explored, which must not hide a fault.
            left -= crash.seconds
            with contextlib.suppress(WorkerLost):
                again = self._ask(survey, case, replace(options, may_crash=False), left)
                if again.results.functions:
                    again.reason, case.has_crashed = f"on a variant of its inputs, it {crash}", True
                    return again
            raise

    def _ask(self, survey: Survey, case: Case, options: TraceOptions, limit: float) -> Examination:
        assert self._setting is not None
        source, seed, device = survey.source, self._plan.seed, self._setting.device
        request = Examine(
            source.module, case.listed, options, seed, device, _SHARE_FOR_SEARCH * limit
        )
        with contextlib.closing(self._hosts.worker_for(source, rehearses=True)) as worker:
            examination: Examination = worker.ask(request, limit, "--timeout")
        return examination

    def _examined(self, survey: Survey) -> None:
        self._waiting[survey.source.path] -= 1
        if not self._waiting[survey.source.path]:
            self._hosts.release(survey.source)


def _after(error: Refused) -> Examination:
    if error.raised.is_usage:
        raise ConfigError(str(error)) from error
    detail = f"\n{error.raised.traceback}" if os.environ.get("GRADLINT_DEBUG") else ""
    examination = Examination(reason=f"examining it raised {error}{detail}")
    examination.results.internal_errors[str(error)] += 1
    return examination
