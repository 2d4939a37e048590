"""The lines where a value leaves the graph, on purpose or not, and still reaches the loss."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PartialCut:
    path: str | None
    line: int | None
    how: str
    parameters: tuple[str, ...]
    """The parameters that lose a part of their gradient at this cut."""

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}" if self.path else "(no source)"
