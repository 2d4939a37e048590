"""Counts each call's nodes under its verdict, once for each line and shape."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import NamedTuple

from gradlint.core.extent import Place
from gradlint.results.evidence import DOMAIN, Answer, Entry, note_entry
from gradlint.results.process import Results
from gradlint.results.status import NodeGroup, Status
from gradlint.runtime.evidence import REAL_STEP, SECOND_DERIVATIVE, Verdict, status_of
from gradlint.runtime.explain.wording import derivative
from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.reporting.graph_summary import place_of, place_of_unowned
from gradlint.runtime.verify.checks.real_step import NOT_FINITE
from gradlint.runtime.verify.selection import Key, ReplaySelection, key_of, name_of


class _Count(NamedTuple):
    place: Place
    group: NodeGroup
    nodes: int
    function: str | None = None
    has_failed_before: bool = False


_UNSEEN = "no call that the tracer saw made it; run its forward inside the trace, as eager code"


class NodeCounter:
    def __init__(self, results: Results, selection: ReplaySelection) -> None:
        self._results, self._selection = results, selection
        self._overflowed: dict[Key, list[_Count]] = {}
        """Earlier steps' calls whose real gradient was not finite, as under a loss scaler."""
        self._overflowing: dict[Key, list[_Count]] = collections.defaultdict(list)
        self._failed: collections.Counter[Key] = collections.Counter()
        """For each signature and place, the most calls that failed in one earlier step."""
        self._failing: collections.Counter[Key] = collections.Counter()

    def count_unowned(self, names: Iterable[str], reason: str = _UNSEEN) -> None:
        for name, nodes in collections.Counter(names).items():
            self._results.count(
                place_of_unowned(name), NodeGroup(Status.SKIPPED, name, reason), nodes
            )

    def count_sums(self, names: Iterable[str]) -> None:
        for name in names:
            self._results.count(place_of_unowned(name), NodeGroup(Status.VERIFIED), 1)

    def count(self, call: Call, flow: ObservedGradients, verdict: Verdict) -> None:
        if call in self._selection.capped and verdict.status is not Status.FAILED:
            self._results.capped[name_of(call.callee)] += bool(flow.nodes)
            return
        if excuse := verdict.undeclared_excuse:
            for callee in (call.callee, *call.callee.applies):
                if callee.is_third_party:
                    self._results.undeclared.setdefault(name_of(callee), excuse)
        is_repeat = self._selection.is_repeat(call, flow.creates_graph)
        if is_repeat and verdict.status is not Status.FAILED:
            self._results.repeated += flow.nodes
        elif flow.nodes:
            self._count_first_order(call, flow, verdict)
        if nodes := flow.derived_nodes.get(2):
            self.count_derived(call, 2, nodes, call.second_order_status)

    def count_derived(self, call: Call, order: int, nodes: int, status: Status | None) -> None:
        """None stands for a repeat."""
        if status is None:
            self._results.repeated += nodes
            return
        cause = f"its {derivative(order)} was not decided; try `torch.autograd.gradgradcheck` on it"
        is_decided = status in (Status.VERIFIED, Status.FAILED)
        group = NodeGroup(status) if is_decided else NodeGroup(status, call.callee.name, cause)
        count = _Count(place_of(call, order), group, nodes)
        self._book(self._remembered(call, count))

    def end_step(self) -> None:
        self._selection.end_step()
        self._overflowed |= self._overflowing
        self._overflowing.clear()
        self._failed |= self._failing
        self._failing.clear()

    def _count_first_order(self, call: Call, flow: ObservedGradients, verdict: Verdict) -> None:
        key, callee = key_of(call, flow.creates_graph), call.callee
        for earlier in self._overflowed.pop(key, ()):
            self._withdraw(earlier)
        name = name_of(callee) if callee.is_third_party else None
        group = NodeGroup(verdict.status, callee.name if verdict.reason else "", verdict.reason)
        count = _Count(place_of(call), group, flow.nodes, name)
        if name is not None:
            self._note_function(name, call, verdict, flow.nodes)
        if flow.creates_graph:
            call.second_order_status = _second_order_status(verdict)
        call.was_counted = True
        if any(each.reason == NOT_FINITE for each in verdict.on(REAL_STEP)):
            count = self._remembered(call, count, lasts=False)
            self._overflowing[key].append(count)
        else:
            count = self._remembered(call, count)
            self._selection.settle(call, flow.creates_graph)
        self._book(count)

    def _remembered(self, call: Call, count: _Count, *, lasts: bool = True) -> _Count:
        """Says whether the call has failed before. A count that may be withdrawn does not last."""
        if count.group.status is not Status.FAILED:
            return count
        key = (call.signature, count.place)
        is_again = self._failing[key] < self._failed[key]
        self._failing[key] += lasts or is_again
        return count._replace(has_failed_before=is_again)

    def _book(self, count: _Count) -> None:
        place, group, nodes, function, is_again = count
        self._results.count(place, group, nodes, is_drawn=not is_again)
        if is_again:
            self._results.failed_again[function] += nodes

    def _withdraw(self, count: _Count) -> None:
        """A later step's call takes the place of one that overflowed."""
        results, name = self._results, count.function
        self._book(count._replace(nodes=-count.nodes))
        results.repeated += count.nodes
        if name is not None:
            results.functions[name] -= collections.Counter({count.group.status: count.nodes})
            entry = results.evidence[name].get((REAL_STEP, None))
            if entry is not None and entry.reason == NOT_FINITE:
                del results.evidence[name][REAL_STEP, None]

    def _note_function(self, name: str, call: Call, verdict: Verdict, nodes: int) -> None:
        self._results.functions[name][verdict.status] += nodes
        self.note_evidence(name, call, verdict)

    def note_evidence(self, name: str, call: Call, verdict: Verdict) -> None:
        for each in verdict.evidence:
            entries = self._results.evidence.setdefault(name, {})
            key = (each.check, None if each.index is None else call.input_name(each.index))
            reason = each.fault.message if each.fault else each.reason
            entry = Entry(each.answer, each.resolution, reason)
            note_entry(entries, key, entry)
            if each.learnt_domain:
                note_entry(entries, (DOMAIN, key[1]), Entry(Answer.HELD, None, each.learnt_domain))


def _second_order_status(verdict: Verdict) -> Status:
    if evidence := verdict.on(SECOND_DERIVATIVE):
        return status_of(evidence)[0]
    is_restricted = any(each.learnt_domain for each in verdict.evidence)
    is_excused = verdict.status is Status.SURROGATE or is_restricted
    return Status.SURROGATE if is_excused else Status.SKIPPED
