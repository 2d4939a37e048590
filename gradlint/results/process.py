"""One process's results: verdict counts, and one finding for each cause."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from gradlint.core.expectations import Answers, Expectation, note_answer
from gradlint.core.extent import Place
from gradlint.core.findings import Finding
from gradlint.results.cuts import PartialCut
from gradlint.results.evidence import Entries, note_entry
from gradlint.results.graph import GraphSummary
from gradlint.results.ranks import RankRecord
from gradlint.results.status import NodeGroup, Status

Key = tuple[object, ...]


def _counters() -> dict[str, collections.Counter[Status]]:
    return collections.defaultdict(collections.Counter)


@dataclass
class Results:
    """One process's results."""

    steps: int = 0
    updates: int = 0
    """The optimiser steps seen."""
    optimisers: int = 0
    """How many were built."""
    watched: int = 0
    """The steps that `--watch` only watched."""
    repeated: int = 0
    failed_again: collections.Counter[str | None] = field(default_factory=collections.Counter)
    """Failed nodes that had also failed in an earlier step, by custom Function or None."""
    nodes: collections.Counter[NodeGroup] = field(default_factory=collections.Counter)
    functions: dict[str, collections.Counter[Status]] = field(default_factory=_counters)
    capped: collections.Counter[str] = field(default_factory=collections.Counter)
    """By custom Function, the calls that came past a cap. They are outside `nodes`."""
    evidence: dict[str, Entries] = field(default_factory=dict)
    """By custom Function."""
    undeclared: dict[str, str] = field(default_factory=dict)
    """The custom Functions that count as surrogates without a declaration, each with its kind."""
    defined: set[str] = field(default_factory=set)
    """The user's own Functions that the program has defined."""
    unrecorded: dict[tuple[str, Place | None], str] = field(default_factory=dict)
    """Why a custom Function has no call of its own, by its name and the region that it is in."""
    only_matches: dict[str, bool] = field(default_factory=dict)
    """Whether each pattern of `--only` has matched a call."""
    expectations: dict[Expectation, Answers] = field(default_factory=dict)
    partial_cuts: dict[Key, PartialCut] = field(default_factory=dict)
    findings: dict[Key, Finding] = field(default_factory=dict)
    provisional: dict[Key, Finding] = field(default_factory=dict)
    """Findings that rest on all the steps so far, and that the next step may withdraw."""
    occurrences: collections.Counter[Key] = field(default_factory=collections.Counter)
    internal_errors: collections.Counter[str] = field(default_factory=collections.Counter)
    """Errors in the tracer's bookkeeping, which were kept from the program."""
    graph: GraphSummary = field(default_factory=GraphSummary)
    rank: int | None = None
    jobs: dict[tuple[object, int], RankRecord] = field(default_factory=dict)
    """By job and rank."""
    torch_version: str | None = None

    @property
    def statuses(self) -> set[Status]:
        return {group.status for group in +self.nodes}

    def count(self, place: Place, group: NodeGroup, nodes: int, *, is_drawn: bool = True) -> None:
        if nodes:
            self.nodes[group] += nodes
            if not self.nodes[group]:
                del self.nodes[group]
            self.graph.count(place, group.status.value, nodes * is_drawn)

    def add(self, key: Key, finding: Finding, occurrences: int = 1) -> None:
        """The first finding for a cause stands, unless a later one is more severe."""
        known = self.findings.get(key)
        if known is None or not known.severity.reaches(finding.severity):
            self.findings[key] = finding.also_at(known)
        else:
            self.findings[key] = known.also_at(finding)
        self.occurrences[key] += occurrences

    def absorb(self, other: Results) -> None:
        """Add the counts and findings of another process or call."""
        self.steps = max(self.steps, other.steps)
        self.updates = max(self.updates, other.updates)
        self.optimisers = max(self.optimisers, other.optimisers)
        self.watched = max(self.watched, other.watched)
        self.repeated += other.repeated
        self.failed_again += other.failed_again
        self.nodes += other.nodes
        self.internal_errors += other.internal_errors
        self.partial_cuts = other.partial_cuts | self.partial_cuts
        self.defined |= other.defined
        self.undeclared = other.undeclared | self.undeclared
        self.torch_version = self.torch_version or other.torch_version
        for pattern, has_matched in other.only_matches.items():
            self.only_matches[pattern] = has_matched or self.only_matches.get(pattern, False)
        for expectation, answers in other.expectations.items():
            merged = self.expectations.setdefault(expectation, {})
            for module, answer in answers.items():
                note_answer(merged, module, answer)
        for name, counts in other.functions.items():
            self.functions[name] += counts
        for name, entries in other.evidence.items():
            for question, entry in entries.items():
                note_entry(self.evidence.setdefault(name, {}), question, entry)
        for key, finding in (other.provisional | other.findings).items():
            self.add(key, finding, other.occurrences[key])
