"""The verdicts on earlier calls, which spare a later one part of its checks."""

from __future__ import annotations

from gradlint.results.status import Status
from gradlint.runtime.evidence import Verdict
from gradlint.runtime.record.call import Call


class PreviousVerdicts:
    def __init__(self) -> None:
        self._verdicts: dict[object, tuple[Verdict, tuple[object, ...]]] = {}

    def of(self, call: Call) -> Verdict | None:
        """Only a call that ran the same code counts, and an excuse needs the very same options."""
        verdict, options = self._verdicts.get(_key(call), (None, ()))
        is_excuse = verdict is not None and verdict.status is Status.SURROGATE
        return None if is_excuse and options != call.options else verdict

    def note(self, call: Call, verdict: Verdict) -> None:
        if verdict.status is not Status.SKIPPED and self.of(call) is None:
            self._verdicts[_key(call)] = (verdict, call.options)


def _key(call: Call) -> object:
    return call.signature, frozenset(call.path)
