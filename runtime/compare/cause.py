"""Where two programs first part."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from gradlint.core.findings import Location


class Phase(str, enum.Enum):
    SET_UP = "the set-up"
    FORWARD = "forward"
    BACKWARD = "backward"
    LOOP = "the loop"
    UPDATE = "the update"


@dataclass(frozen=True)
class Cause:
    phase: Phase
    line: Location | None
    """The candidate's."""
    detail: str
    """What happens there, as a clause."""
    related: tuple[tuple[Location | None, str], ...] = ()
    reference_line: Location | None = None
    loses_term: bool = False
    """One of the reference's paths from the loss to the weights is absent."""
