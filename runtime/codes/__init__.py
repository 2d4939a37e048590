"""What each runtime finding means, one to a file. Imports no torch: `gradlint rule` reads these."""

from __future__ import annotations

from dataclasses import dataclass

from gradlint.catalog import Rule


@dataclass(frozen=True)
class RuntimeRule(Rule):
    impact: str = ""
    help: str = ""
    causes: tuple[str, ...] = ()
    """The prefixes of the static rules whose findings could explain this one."""
    blames_line: bool = False
    """The finding belongs at the line that did the harm, even when a Function suffered it."""
