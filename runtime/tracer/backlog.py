"""Gathers the large built-in calls that a running backward is done with, to be proved and freed."""

from __future__ import annotations

from gradlint.runtime.record.backward_observer import ObservedGradients
from gradlint.runtime.record.call import Call
from gradlint.runtime.replay.splitting import piece_size
from gradlint.runtime.verify.checks import direct

_PIECES_IN_A_BATCH = 8


class Backlog:
    """Calls that wait to be checked until there are enough to be worth a read of the device."""

    def __init__(self) -> None:
        self._flows: dict[Call, ObservedGradients] = {}
        self._pieces = 0.0

    def add(self, call: Call, flow: ObservedGradients) -> dict[Call, ObservedGradients]:
        """The batch that this call completes, if any."""
        if direct.applies(call, flow) and direct.is_routine(call, has_previous_verdict=False):
            self._flows[call] = flow
            self._pieces += call.size / piece_size(call)
        if self._pieces < _PIECES_IN_A_BATCH:
            return {}
        batch, self._flows, self._pieces = self._flows, {}, 0.0
        return batch
