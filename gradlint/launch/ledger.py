"""The books of a trace: verdict counts, and one finding for each cause."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradlint.atlas import Atlas, Place
from gradlint.findings import Finding, in_source_order
from gradlint.report import Report

Key = tuple[object, ...]


class Status(str, enum.Enum):
    VERIFIED = "verified"
    FAILED = "failed"
    SURROGATE = "surrogate"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


def _counters() -> dict[str, collections.Counter[Status]]:
    return collections.defaultdict(collections.Counter)


@dataclass
class Ledger:
    """One process's results."""

    steps: int = 0
    repeated: int = 0
    nodes: collections.Counter[tuple[Status, str]] = field(default_factory=collections.Counter)
    """By status and reason."""
    functions: dict[str, collections.Counter[Status]] = field(default_factory=_counters)
    findings: dict[Key, Finding] = field(default_factory=dict)
    provisional: dict[Key, Finding] = field(default_factory=dict)
    """Findings that rest on all the steps so far, and that the next step may withdraw."""
    occurrences: collections.Counter[Key] = field(default_factory=collections.Counter)
    own_faults: collections.Counter[str] = field(default_factory=collections.Counter)
    """Errors in the tracer's bookkeeping, which were kept from the program."""
    atlas: Atlas = field(default_factory=Atlas)
    rank: int | None = None
    torch_version: str | None = None

    def count(self, place: Place, status: Status, nodes: int, reason: str) -> None:
        if nodes:
            self.nodes[status, reason] += nodes
            self.atlas.count(place, status.value, nodes)

    def add(self, key: Key, finding: Finding, occurrences: int = 1) -> None:
        """The first finding for a cause stands, unless a later one is more severe."""
        known = self.findings.get(key)
        if known is None or not known.severity.reaches(finding.severity):
            self.findings[key] = finding
        self.occurrences[key] += occurrences


def merge(ledgers: Sequence[Ledger]) -> Report:
    """One report for all the processes of a run."""
    total = Ledger()
    ranks: dict[Key, set[int]] = collections.defaultdict(set)
    ledgers = sorted(ledgers, key=lambda ledger: ledger.rank or 0)
    for ledger in ledgers:
        total.steps = max(total.steps, ledger.steps)
        total.repeated += ledger.repeated
        total.nodes += ledger.nodes
        total.own_faults += ledger.own_faults
        total.torch_version = total.torch_version or ledger.torch_version
        for name, counts in ledger.functions.items():
            total.functions[name] += counts
        for key, finding in (ledger.provisional | ledger.findings).items():
            total.add(key, finding, ledger.occurrences[key])
            ranks[key] |= set() if ledger.rank is None else {ledger.rank}
    findings = [
        _with_spread(finding, total.occurrences[key], ranks[key])
        for key, finding in total.findings.items()
    ]
    summary = _summary(total)
    if traced := {ledger.rank for ledger in ledgers if ledger.steps and ledger.rank is not None}:
        summary["ranks"] = sorted(traced)
    # The atlases are combined only when they are drawn, as a block merges after every change.
    atlases = tuple(ledger.atlas for ledger in ledgers)
    return Report(in_source_order(findings), summary, atlases)


def undecided(summary: Mapping[str, Any]) -> str | None:
    """Why the trace decided nothing, if so."""
    if not summary["steps"]:
        return "the program ran no backward, so nothing was checked"
    if not summary["verified"] + summary["failed"] + summary["surrogate"]:
        return "no node could be decided"
    return None


def _with_spread(finding: Finding, occurrences: int, ranks: set[int]) -> Finding:
    evidence = dict(finding.evidence)
    if occurrences > 1:
        evidence["occurrences"] = occurrences
    if ranks:
        evidence["ranks"] = sorted(ranks)
        label = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"
        finding = dataclasses.replace(finding, message=f"{finding.message} (on {label})")
    return dataclasses.replace(finding, evidence=evidence)


def _summary(ledger: Ledger) -> dict[str, Any]:
    by_status = dict.fromkeys((status.value for status in Status), 0)
    for (status, _), nodes in ledger.nodes.items():
        by_status[status.value] += nodes
    explained = [(-nodes, reason, status) for (status, reason), nodes in ledger.nodes.items()]
    return {
        "nodes": sum(by_status.values()),
        **by_status,
        "repeated": ledger.repeated,
        "steps": ledger.steps,
        "reasons": [
            {"status": status.value, "reason": reason, "nodes": -nodes}
            for nodes, reason, status in sorted(explained)
            if reason
        ],
        "custom_functions": {
            name: {status.value: nodes for status, nodes in counts.items()}
            for name, counts in sorted(ledger.functions.items())
        },
        "tracer_errors": dict(ledger.own_faults),
        "torch": ledger.torch_version,
        "program_status": None,
    }
