"""Traces one call, and keeps what it shows of one Function."""

from __future__ import annotations

import collections
import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any

from gradlint.core.findings import Finding, Severity
from gradlint.core.monitor import Monitor
from gradlint.core.options import TraceOptions
from gradlint.results.process import Results
from gradlint.results.status import NodeGroup, Status
from gradlint.runtime.search.invent.call_spec import Invocation
from gradlint.runtime.search.invent.subject import Subject
from gradlint.runtime.source.declarations import Declarations, qualified_names
from gradlint.runtime.tracer.one_call import trace_call


@dataclass(frozen=True)
class Trial:
    results: Results
    """The results of the Function under test, without those of its callers' other ops."""

    @property
    def failing(self) -> list[Finding]:
        return [f for f in self.results.findings.values() if f.severity is not Severity.NOTE]

    @property
    def statuses(self) -> set[Status]:
        return self.results.statuses

    @property
    def is_decided(self) -> bool:
        return bool(self.statuses) and self.statuses.isdisjoint(
            {Status.INCONCLUSIVE, Status.SKIPPED}
        )


@dataclass(frozen=True)
class TrialRunner:
    subject: Subject
    options: TraceOptions
    monitor: Monitor
    deadline: float
    declarations: Declarations
    internal_errors: collections.Counter[str] = field(default_factory=collections.Counter)
    """gradlint's own errors in all the trials, whichever of them gives the verdict."""

    @property
    def traced_name(self) -> str:
        return qualified_names(self.subject.callee)[0]

    def trial(self, call: Invocation, **changes: Any) -> Trial:
        """`changes` are to the options."""
        left = self.deadline - time.thread_time()
        limits = {
            "only": (self.subject.callee.name,),
            "time_budget": left,
            "deadline": self.deadline,
        }
        options = dataclasses.replace(self.options, **{**limits, **changes})
        results = trace_call(*call, options, self.monitor)
        self.internal_errors.update(results.internal_errors)
        return Trial(self._own(results))

    def _own(self, results: Results) -> Results:
        """A caller's other ops and Functions get their own turn, or are not the package's."""
        callee, name = self.subject.callee, self.traced_name
        counts = +results.functions[name]
        nodes = collections.Counter(
            {group: n for group, n in results.nodes.items() if group.subject == callee.name}
        )
        for status, count in counts.items():
            explained = sum(n for group, n in nodes.items() if group.status is status)
            nodes[NodeGroup(status)] = count - explained
        findings = results.provisional | results.findings
        return dataclasses.replace(
            results,
            nodes=+nodes,
            functions={name: counts} if counts else {},
            evidence={name: results.evidence[name]} if name in results.evidence else {},
            undeclared={name: results.undeclared[name]} if name in results.undeclared else {},
            findings={key: each for key, each in findings.items() if each.subject == callee.name},
            provisional={},
            unrecorded={},
        )
