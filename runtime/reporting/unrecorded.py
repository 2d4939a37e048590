"""Notes the custom Functions whose backward runs without a recorded call of their own."""

from __future__ import annotations

from collections.abc import Iterable

from torch.autograd.graph import Node

from gradlint.results.process import Results
from gradlint.runtime import internals
from gradlint.runtime.record import ownership
from gradlint.runtime.record.backward_observer import Execution
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.callee import Callee, Kind
from gradlint.runtime.reporting.graph_summary import place_of
from gradlint.runtime.source.declarations import qualified_names
from gradlint.runtime.verify.selection import PAST_CAP

_ALONE = "call it once in plain eager code, with a backward, to check it"
_UNSEEN = (
    "the tracer did not see its forward; run the forward inside the trace, on the same thread, "
    "and outside `torch.func`"
)


def note_watched(results: Results, executions: Iterable[Execution]) -> None:
    """One that is part of a region is decided if the region is."""
    for execution in executions:
        owner = execution.owner
        if owner is None:
            for name in _names(_applied_by(execution.node)):
                results.unrecorded[name, None] = _UNSEEN
        elif (host := owner.call).callee.kind is Kind.REGION and not (
            owner.is_derived or host.has_twin
        ):
            for name in _names([*host.callee.applies, *_applied_by(execution.node)]):
                reason = f"it ran inside {host.callee.name}, which was not decided; {_ALONE}"
                results.unrecorded[name, place_of(host)] = reason


def note_unwatched(results: Results, nodes: Iterable[Node], host: Call | None) -> None:
    """Notes the custom Functions of a backward pass that runs inside a call or a transform."""
    where = f"`{host.callee.name}`" if host else "a transform, a hook or another call"
    for node in nodes:
        for name in _names(_applied_by(node)):
            reason = f"its backward ran inside {where}, where single calls are not seen; {_ALONE}"
            results.unrecorded.setdefault((name, None), reason)


def note_running(results: Results, node: Node, host: Call | None, *, is_nested: bool) -> None:
    """Notes a custom node that no call owns.

    A trace of custom Functions only does not watch every pass.
    """
    reason = ownership.why_passed_over(node)
    if reason is None and is_nested:
        note_unwatched(results, [node], host)
        return
    for name in _names(_applied_by(node)):
        if reason == PAST_CAP:
            results.capped[name] += 1
        else:
            results.unrecorded[name, None] = reason or _UNSEEN


def names_behind(function: type) -> list[str]:
    """The name of the Function or op whose nodes have this class, unless it is torch's own."""
    return _names(_callees_behind(function))


def _applied_by(node: Node) -> list[Callee]:
    return _callees_behind(internals.function_of(node))


def _callees_behind(function: type | None) -> list[Callee]:
    if function is None:
        return []
    if (operator := internals.operator_behind(function)) is not None:
        return [Callee(operator, Kind.OPERATOR, function)]
    function = internals.function_behind(function)
    return [Callee(function.__name__, Kind.FUNCTION, function, function)]


def _names(callees: Iterable[Callee]) -> list[str]:
    return [qualified_names(callee)[0] for callee in callees if not callee.is_from_torch]
