"""What a trace left unchecked, read from its summary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def undecided(summary: Mapping[str, Any]) -> str | None:
    """Why the trace decided nothing, if so."""
    if not summary["steps"]:
        return "the program ran no backward, so nothing was checked"
    if not summary["verified"] + summary["failed"] + summary["surrogate"]:
        return "no node could be decided"
    return None
