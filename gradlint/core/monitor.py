"""How a tracer tells whoever runs it what it is doing."""

from __future__ import annotations


class Monitor:
    """Listens to nothing, which is all that a `gradlint.trace()` block needs."""

    stops_program = False
    """Whether gradlint chooses where the trace ends. The end of a block is the user's choice."""

    def replaying(self, subject: str, path: str | None, line: int | None) -> None:
        """A replay begins; if the process dies now, that call is to blame."""

    def expect_progress_within(self, seconds: float) -> None:
        """One run of the replay begins."""

    def idle(self) -> None:
        """The replay has ended."""

    def changed(self) -> None:
        """The results holds something new."""

    def may_go_on(self, updates: int) -> bool:
        """Whether the program has steps to run that the trace will not see."""
        return True

    def step_finished(self, updates: int) -> None:
        """A backward pass or an optimiser's step has been checked. May end the process."""
