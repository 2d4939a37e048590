"""Counts each call's nodes under its verdict, once for each line and shape."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from gradlint.results.evidence import Entry, note_entry
from gradlint.results.graph import Place
from gradlint.results.process import Results
from gradlint.results.status import Status
from gradlint.runtime.checks.real_step import NOT_FINITE
from gradlint.runtime.explain.wording import derivative
from gradlint.runtime.record.call import Call
from gradlint.runtime.record.watch import Flow
from gradlint.runtime.session.graph_summary import place_of, place_of_unowned
from gradlint.runtime.session.selection import Key, ReplaySelection, key_of, name_of
from gradlint.runtime.verdict import REAL_STEP, SECOND_DERIVATIVE, Verdict, status_of

_Count = tuple[Place, Status, int, str, str | None]
_UNSEEN = "no call that the tracer saw made it; run its forward inside the trace, as eager code"


class NodeCounter:
    def __init__(self, results: Results, selection: ReplaySelection) -> None:
        self._results, self._selection = results, selection
        self._overflowed: dict[Key, list[_Count]] = {}
        """Earlier steps' calls whose real gradient was not finite, as under a loss scaler."""
        self._overflowing: dict[Key, list[_Count]] = collections.defaultdict(list)

    def count_unowned(self, names: Iterable[str], reason: str = _UNSEEN) -> None:
        for name, nodes in collections.Counter(names).items():
            self._results.count(place_of_unowned(name), Status.SKIPPED, nodes, f"{name}: {reason}")

    def count_sums(self, names: Iterable[str]) -> None:
        for name in names:
            self._results.count(place_of_unowned(name), Status.VERIFIED, 1, "")

    def count(self, call: Call, flow: Flow, verdict: Verdict) -> None:
        if call in self._selection.capped and verdict.status is not Status.FAILED:
            self._results.capped[name_of(call.callee)] += bool(flow.nodes)
            return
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
        reason = (
            f"{call.callee.name}: its {derivative(order)} was not decided; "
            "try `torch.autograd.gradgradcheck` on it"
        )
        is_decided = status in (Status.VERIFIED, Status.FAILED)
        self._results.count(place_of(call, order), status, nodes, "" if is_decided else reason)

    def end_step(self) -> None:
        self._selection.end_step()
        self._overflowed |= self._overflowing
        self._overflowing.clear()

    def _count_first_order(self, call: Call, flow: Flow, verdict: Verdict) -> None:
        key, callee = key_of(call, flow.creates_graph), call.callee
        for earlier in self._overflowed.pop(key, ()):
            self._withdraw(*earlier)
        name = name_of(callee) if callee.is_third_party else None
        reason = f"{callee.name}: {verdict.reason}" if verdict.reason else ""
        self._results.count(place_of(call), verdict.status, flow.nodes, reason)
        if name is not None:
            self._note_function(name, call, verdict, flow.nodes)
        if flow.creates_graph:
            call.second_order_status = _second_order_status(verdict)
        call.was_counted = True
        if any(each.reason == NOT_FINITE for each in verdict.on(REAL_STEP)):
            self._overflowing[key].append(
                (place_of(call), verdict.status, flow.nodes, reason, name)
            )
        else:
            self._selection.settle(call, flow.creates_graph)

    def _withdraw(
        self, place: Place, status: Status, nodes: int, reason: str, name: str | None
    ) -> None:
        """A later step's call takes the place of one that overflowed."""
        results = self._results
        results.count(place, status, -nodes, reason)
        results.repeated += nodes
        if name is not None:
            results.functions[name] -= collections.Counter({status: nodes})
            entry = results.evidence[name].get((REAL_STEP, None))
            if entry is not None and entry.reason == NOT_FINITE:
                del results.evidence[name][REAL_STEP, None]

    def _note_function(self, name: str, call: Call, verdict: Verdict, nodes: int) -> None:
        self._results.functions[name][verdict.status] += nodes
        self.note_evidence(name, call, verdict)

    def note_evidence(self, name: str, call: Call, verdict: Verdict) -> None:
        for each in verdict.evidence:
            key = (each.check, None if each.index is None else call.input_name(each.index))
            reason = each.fault.message if each.fault else each.reason
            entry = Entry(each.answer, each.resolution, reason)
            note_entry(self._results.evidence.setdefault(name, {}), key, entry)


def _second_order_status(verdict: Verdict) -> Status:
    if evidence := verdict.on(SECOND_DERIVATIVE):
        return status_of(evidence)[0]
    return Status.SURROGATE if verdict.status is Status.SURROGATE else Status.SKIPPED
