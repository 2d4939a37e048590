"""Finds the custom Functions that ran and were not decided, each with a reason."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gradlint.core.extent import Place
from gradlint.results.graph import GraphSummary
from gradlint.results.process import Results
from gradlint.results.status import Status

PASSED_OVER = (
    "`--quick` checked another call from the same line with the same shapes; "
    "leave it out to check every call"
)
_UNDECIDED = (Status.INCONCLUSIVE, Status.SKIPPED)


def undecided_functions(total: Results, processes: Sequence[Results]) -> dict[str, str]:
    """`total` holds the counts of all the `processes`."""
    found = dict(_recorded(total))
    for results in processes:
        for (name, host), reason in results.unrecorded.items():
            if host is None or not _is_decided(host, results.graph, total):
                found.setdefault(name, reason)
    return dict(sorted(found.items()))


def _recorded(results: Results) -> Iterator[tuple[str, str]]:
    for name, counts in results.functions.items():
        if undecided := sum(counts[status] for status in _UNDECIDED):
            reasons = _reasons_for(name, results)
            if set(reasons) != {PASSED_OVER} or undecided == counts.total():
                yield name, min(reasons, key=PASSED_OVER.__eq__, default="it was not decided")


def _reasons_for(name: str, results: Results) -> list[str]:
    """Why the nodes of a Function were not decided, the commonest cause first."""
    return [
        group.cause
        for group, _ in results.nodes.most_common()
        if group.status in _UNDECIDED and f".{name}".endswith(f".{group.subject}")
    ]


def _is_decided(host: Place, graph: GraphSummary, total: Results) -> bool:
    number = graph.places.get(host)
    statuses = {status for status in Status if (number, status.value) in graph.verdicts}
    if Status.SKIPPED in statuses and set(_reasons_for(host[1], total)) == {PASSED_OVER}:
        statuses.remove(Status.SKIPPED)
    return bool(statuses) and statuses.isdisjoint(_UNDECIDED)
