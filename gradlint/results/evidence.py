"""What each check showed of a custom Function's inputs, over all of its calls."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

FORMULA = "formula"
DOMAIN = "domain"
EXPLORE = "explore"
COVERAGE = "coverage"
JVP = "jvp rule"
VMAP = "vmap rule"


class Answer(str, enum.Enum):
    """From the most to the least telling, which is how the calls of one Function are summed up."""

    FAILED = "failed"
    UNDECIDED = "undecided"
    EXCUSED = "excused"
    HELD = "held"
    NOT_ASKED = "not asked"


class Entry(NamedTuple):
    answer: Answer
    resolution: float | None
    reason: str


Entries = dict[tuple[str, str | None], Entry]
"""By check and input. None stands for all the inputs."""


def note_entry(entries: Entries, key: tuple[str, str | None], entry: Entry) -> None:
    """Keep the worse of the answers, and of equal ones the coarser."""
    entries[key] = min(
        entries.get(key, entry),
        entry,
        key=lambda each: (list(Answer).index(each.answer), -(each.resolution or 0.0)),
    )


def to_json(entries: Mapping[tuple[str, str | None], Entry]) -> dict[str, Any]:
    asked = {check for (check, _), entry in entries.items() if entry.answer is not Answer.NOT_ASKED}
    shown = {
        (check, name): entry
        for (check, name), entry in entries.items()
        if entry.answer is not Answer.NOT_ASKED or check not in asked
    }
    formula = [entry for (check, _), entry in shown.items() if check == FORMULA]
    holds = all(entry.answer is Answer.HELD for entry in formula)
    resolutions = [entry.resolution for entry in formula if entry.resolution is not None]
    return {
        "resolution": max(resolutions, default=None) if holds else None,
        "domains": {
            name: entry.reason
            for (check, name), entry in shown.items()
            if check == DOMAIN and entry.answer is Answer.HELD
        },
        "checks": [
            {"check": check, "input": name, **entry._asdict(), "answer": entry.answer.value}
            for (check, name), entry in shown.items()
        ],
    }
