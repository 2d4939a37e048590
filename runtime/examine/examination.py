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
from gradlint.results.examination import Examination
from gradlint.results.process import Results
from gradlint.runtime.examine import examples
from gradlint.runtime.examine.leads import Candidate, PreconditionSearch
from gradlint.runtime.examine.trial import TrialRunner
from gradlint.runtime.search.invent.attempt import Runner
from gradlint.runtime.search.invent.call_spec import CallSpec, Invocation
from gradlint.runtime.search.invent.entry_points import EntryPoints
from gradlint.runtime.search.invent.search import plainest
from gradlint.runtime.search.invent.searches import Searches
from gradlint.runtime.search.invent.subject import Subject
from gradlint.runtime.search.invent.values import Setting
from gradlint.runtime.sites import summarise
from gradlint.runtime.source.declarations import Declarations

_SEARCHING, _FOLLOWING = 0.5, 0.85
"""The shares of the time by which the search, and the trials of restrictions, must have ended."""
_MOST_LEADS = 3


def examine(
    subject: Subject,
    options: TraceOptions,
    *,
    seed: int,
    device: str,
    seconds: float,
    monitor: Monitor,
) -> Examination:
    started, declarations = time.monotonic(), Declarations(options)
    bench = TrialRunner(subject, options, monitor, started + seconds, declarations)
    settings = settings_for(options.root or os.curdir)
    intent = declarations.intent_of(subject.callee).merged(settings.intent_for(subject.name))
    if intent.no_replay:
        return Examination(reason="it is declared `no-replay`; remove that to have it checked")
    if intent.examples:
        return _on_examples(bench, intent.examples, settings.root)
    routes = EntryPoints(subject)
    runner = Runner(subject, intent.domains, started + _FOLLOWING * seconds)
    direct = _in_domains(CallSpec(routes.direct(), seed, Setting(device=device)), intent.domains)
    through = (CallSpec(route, seed, direct.setting) for route in routes.through_callers())
    searches = Searches(runner, through, direct, started + _SEARCHING * seconds)
    investigator, leads = PreconditionSearch(bench, routes, runner), list[Candidate]()
    for attempt in searches.attempts():
        leads.append(lead := investigator.follow(plainest(runner, attempt)))
        # A caller may yet show what a direct call lacked.
        is_trusted = attempt.spec.route.caller is not None or not lead.mismatches
        is_undecided = not (lead.is_settled or lead.mismatches)
        if (lead.is_settled and is_trusted) or len(leads) + is_undecided >= _MOST_LEADS:
            break
    if not leads:
        return Examination(reason=searches.skip_reason())
    return investigator.conclude(next((e for e in reversed(leads) if e.is_settled), leads[0]))


def _on_examples(bench: TrialRunner, references: Sequence[str], root: str) -> Examination:
    total, target = Results(), bench.subject.target
    for reference in references:
        for args, kwargs in examples.calls_of(reference, root):
            try:
                trial = bench.trial(Invocation(target, args, kwargs))
            except Exception as error:
                raise ConfigError(
                    f"`{bench.subject.name}` refuses the example `{reference}`: {summarise(error)}"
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
