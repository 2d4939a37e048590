"""What gradlint did about the files that a run wrote."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from gradlint.core.findings import display_path
from gradlint.core.names import quoted


@dataclass
class Undone:
    restored: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    """The files that stay as the run left them, each with the reason."""
    backups: str | None = None
    """The folder that holds the earlier content of those."""

    def __bool__(self) -> bool:
        return bool(self.restored or self.removed or self.left)

    def to_dict(self) -> dict[str, Any]:
        return {
            "restored": [display_path(path) for path in self.restored],
            "removed": [display_path(path) for path in self.removed],
            "left": {display_path(path): reason for path, reason in self.left.items()},
            "backups": self.backups,
        }

    def sentence(self) -> str:
        parts = [
            f"{verb} {_outermost(paths)}"
            for verb, paths in (("restored", self.restored), ("removed the new", self.removed))
            if paths
        ]
        for reason in dict.fromkeys(self.left.values()):
            paths = [path for path, its_reason in self.left.items() if its_reason == reason]
            parts.append(f"could not undo {_outermost(paths)} ({reason})")
        if self.backups:
            parts.append(f"the earlier content is under {self.backups}")
        return f"Held back what the run wrote: {'; '.join(parts)}."


def _outermost(paths: list[str]) -> str:
    among = set(paths)
    return quoted([display_path(path) for path in paths if os.path.dirname(path) not in among])
