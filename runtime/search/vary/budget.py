"""The time for a search. It is this thread's own, so a busy machine finds what an idle one does."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from gradlint.runtime.record.skip_reasons import ReplayRefused

_OVERDRAFT = 3
"""Times the allowance. What was begun in time may take this long to finish."""


class Budget:
    def __init__(
        self, seconds: float, on_run: Callable[[], float], at_most: float = math.inf
    ) -> None:
        """`at_most` is never overdrawn."""
        self._seconds, self._on_run = seconds, on_run
        self._began, self._latest = time.thread_time(), time.thread_time() + at_most

    def renew(self) -> None:
        self._began = time.thread_time()

    @property
    def has_time(self) -> bool:
        return self._is_within(self._seconds)

    @property
    def is_overdrawn(self) -> bool:
        return not self._is_within(_OVERDRAFT * self._seconds)

    def on_run(self) -> float:
        """For replays, which it ends once it is overdrawn."""
        if self.is_overdrawn:
            raise ReplayRefused("the time for it was spent")
        return self._on_run()

    def _is_within(self, seconds: float) -> bool:
        return time.thread_time() - self._began < seconds and time.thread_time() < self._latest
