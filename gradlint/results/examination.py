"""What `gradlint test` made of one Function."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradlint.results.process import Results


@dataclass
class Examination:
    results: Results = field(default_factory=Results)
    origin: str | None = None
    """Where its inputs came from, in words."""
    reason: str | None = None
    """Why it was not reached."""
    needs_gpu: bool = False
    """No example would help on this machine."""
