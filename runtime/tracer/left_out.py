"""Counts what a narrow trace does not check, and finds the passes that need no watching."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from torch.autograd.graph import Node

from gradlint.results.process import Results
from gradlint.runtime import internals
from gradlint.runtime.record import ownership
from gradlint.runtime.record.call import Call
from gradlint.runtime.tracer.scheduler import CallScheduler
from gradlint.runtime.verify.selection import LEFT_OUT, OUT_OF_TIME, PAST_CAP, name_of


class LeftOut:
    def __init__(
        self,
        results: Results,
        scheduler: CallScheduler,
        lock: contextlib.AbstractContextManager[object],
    ) -> None:
        self._results, self._lock = results, lock
        self._selection, self._counter = scheduler.selection, scheduler.counter

    def count_if_idle(self, roots: Iterable[Node | None]) -> bool:
        """Whether the pass leads to no call that is to be checked."""
        nodes, reasons = [], dict[Call, str]()
        for node in ownership.walk(roots):
            if (owner := ownership.owner_of(node)) is None:
                nodes.append(node)
            elif (reason := self._reason_for(owner.call)) is None:
                return False
            elif not owner.call.callee.is_third_party:
                nodes.append(node)
            elif not owner.is_derived:
                reasons[owner.call] = reason
        with self._lock:
            self.count(nodes)
            for call, reason in reasons.items():
                if reason == PAST_CAP:
                    self._results.capped[name_of(call.callee)] += 1
                else:
                    self._results.unrecorded[name_of(call.callee), None] = reason
        return True

    def count(self, nodes: Iterable[Node]) -> None:
        names = [
            node.name()
            for node in nodes
            if not (internals.is_accumulator(node) or ownership.is_scaffolding(node))
            and ownership.why_passed_over(node) != PAST_CAP
        ]
        reason = OUT_OF_TIME if self._selection.is_out_of_time else LEFT_OUT
        self._counter.count_unowned(names, reason)

    def _reason_for(self, call: Call) -> str | None:
        if call.callee.is_third_party:
            return self._selection.reason_to_pass_over(call.callee, lambda: call.kind)
        return None if call.callee.leads_to_custom else OUT_OF_TIME
