"""Finds inputs for one Function, from the most trusted source that has any, and checks it."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Sequence

from gradlint.config import ConfigError, settings_for
from gradlint.core.domains import Declared
from gradlint.core.findings import display_path
from gradlint.core.monitor import Monitor
from gradlint.core.options import TraceOptions
from gradlint.output.text import counted
from gradlint.results.examination import Examination
from gradlint.results.process import Results
from gradlint.runtime.examine import examples
from gradlint.runtime.examine.conclusion import conclude
from gradlint.runtime.examine.harvest import stored_calls
from gradlint.runtime.examine.preconditions import Candidate, PreconditionSearch
from gradlint.runtime.examine.trial import TrialRunner
from gradlint.runtime.search.invent.attempt import Runner
from gradlint.runtime.search.invent.call_spec import CallSpec, Invocation
from gradlint.runtime.search.invent.entry_points import EntryPoints
from gradlint.runtime.search.invent.search import plainest
from gradlint.runtime.search.invent.searches import Searches
from gradlint.runtime.search.invent.subject import Subject
from gradlint.runtime.search.invent.values import Setting
from gradlint.runtime.sites import IS_OWN_ERROR, summarise
from gradlint.runtime.source.declarations import Declarations

_SEARCHING, _FOLLOWING = 0.5, 0.85
"""The shares of the time by which the search, and the trials of restrictions, must have ended."""
_MOST_CANDIDATES = 3


def examine(
    subject: Subject,
    options: TraceOptions,
    *,
    seed: int,
    device: str,
    seconds: float,
    monitor: Monitor,
) -> Examination:
    started = time.thread_time()
    trials = TrialRunner(subject, options, monitor, started + seconds, Declarations(options))
    settings = settings_for(options.root or os.curdir)
    intent = trials.declarations.intent_of(subject.callee).merged(settings.intent_for(subject.name))
    if intent.no_replay:
        return Examination(reason="it is declared `no-replay`; remove that to have it checked")
    if intent.examples:
        examination = _on_examples(trials, intent.examples, settings.root)
    else:
        setting = Setting(device=device)
        examination = _on_stored_calls(trials) or _on_invented(
            trials, intent.domains, seed, setting
        )
    examination.results.internal_errors = trials.internal_errors
    return examination


def _on_invented(
    trials: TrialRunner, domains: Declared, seed: int, setting: Setting
) -> Examination:
    now, entry_points = time.thread_time(), EntryPoints(trials.subject)
    seconds = trials.deadline - now
    runner = Runner(trials.subject, domains, now + _FOLLOWING * seconds)
    direct = _in_domains(CallSpec(entry_points.direct(), seed, setting), domains)
    through = (CallSpec(each, seed, setting) for each in entry_points.through_callers())
    searches = Searches(runner, through, direct, now + _SEARCHING * seconds)
    preconditions, found = PreconditionSearch(trials, entry_points, runner), list[Candidate]()
    for attempt in searches.attempts():
        found.append(candidate := preconditions.follow(plainest(runner, attempt)))
        # A caller may yet show what a direct call lacked.
        is_in_doubt = bool(candidate.mismatches or candidate.unrestricted)
        is_trusted = attempt.spec.route.caller is not None or not is_in_doubt
        is_undecided = not (candidate.is_settled or candidate.mismatches)
        if (candidate.is_settled and is_trusted) or len(found) + is_undecided >= _MOST_CANDIDATES:
            break
    if not found:
        return Examination(reason=searches.skip_reason())
    return conclude(next((each for each in reversed(found) if each.is_settled), found[0]), trials)


def _on_stored_calls(trials: TrialRunner) -> Examination | None:
    """None if there is none that the Function still accepts."""
    total, subject, folder, used = Results(), trials.subject, trials.options.stored_calls, 0
    calls = stored_calls(folder, trials.traced_name, subject.target) if folder else ()
    for call in calls:
        try:
            trial = trials.trial(call, explore=trials.options.explore and not used)
        except Exception as error:
            if hasattr(error, IS_OWN_ERROR):
                raise
        else:
            if trial.is_decided:
                total.absorb(trial.results)
                used += 1
    return Examination(total, counted(used, "real call")) if used else None


def _on_examples(trials: TrialRunner, references: Sequence[str], root: str) -> Examination:
    total, target = Results(), trials.subject.target
    for reference in references:
        for args, kwargs in examples.calls_of(reference, root):
            try:
                trial = trials.trial(Invocation(target, args, kwargs))
            except Exception as error:
                raise ConfigError(
                    f"`{trials.subject.name}` refuses the example `{reference}`: {summarise(error)}"
                ) from error
            total.absorb(trial.results)
    names = ", ".join(f"`{display_path(each)}`" for each in references)
    reason = None if total.functions else f"no argument from {names} requires a gradient"
    return Examination(total, f"the example {names}", reason)


def _in_domains(spec: CallSpec, declared: Declared) -> CallSpec:
    domains = {
        hole: names
        for position, hole in enumerate(spec.route.holes)
        for name, names in declared
        if name in (hole.name, str(position)) and hole in spec.arrays
    }
    return spec.given(
        {hole: dataclasses.replace(spec.arrays[hole], domains=d) for hole, d in domains.items()}
    )
