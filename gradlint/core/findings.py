"""The finding: what both passes report, and every output format shows."""

from __future__ import annotations

import enum
import linecache
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradlint.core.extent import Extent


class Severity(str, enum.Enum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"

    def __str__(self) -> str:
        return self.value

    def reaches(self, threshold: Severity) -> bool:
        """Whether this is at least as severe as `threshold`."""
        order = list(Severity)
        return order.index(self) <= order.index(threshold)


@dataclass(frozen=True)
class Location:
    """A span of source: one-based, in code points, with the end exclusive."""

    path: str
    line: int
    column: int
    end_line: int
    end_column: int
    cell: int | None = None
    """In a notebook, the one-based cell that the lines count from."""
    text: str | None = field(default=None, compare=False, repr=False)
    """The first line, for source that is not simply a line of the file at `path`."""

    def source_line(self) -> str:
        if self.text is not None:
            return self.text.rstrip()
        linecache.checkcache(self.path)
        return linecache.getline(self.path, self.line).rstrip()


@dataclass(frozen=True)
class Related:
    location: Location
    message: str


@dataclass(frozen=True)
class Edit:
    """Replaces the lines from `start` up to, and without, `end`. They count from zero."""

    start: int
    end: int
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Fix:
    title: str
    is_safe: bool
    """False if it can change a gradient."""
    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class Finding:
    code: str
    name: str
    severity: Severity
    message: str
    subject: str
    """The Function, op or parameter that the finding is about."""
    location: Location | None
    related: tuple[Related, ...] = ()
    evidence: Mapping[str, Any] = field(default_factory=dict)
    """The facts behind the message, as plain JSON values."""
    impact: str = ""
    """What goes wrong in training."""
    help: str = ""
    """What to do about it."""
    fix: Fix | None = None
    extent: Extent = field(default=Extent(), repr=False, compare=False)

    def also_at(self, other: Finding | None) -> Finding:
        """With the extent of another finding for the same cause, unless that one did no harm."""
        if other is None or (
            other.severity is Severity.NOTE and self.severity is not Severity.NOTE
        ):
            return self
        return replace(self, extent=self.extent | other.extent)

    @property
    def path(self) -> str | None:
        return display_path(self.location.path) if self.location else None

    @property
    def line(self) -> int | None:
        return self.location.line if self.location else None

    @property
    def column(self) -> int | None:
        return self.location.column if self.location else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "name": self.name,
            "severity": self.severity.value,
            "message": self.message,
            "subject": self.subject,
            **_location_to_dict(self.location),
            "related": [
                {**_location_to_dict(related.location), "message": related.message}
                for related in self.related
            ],
            "evidence": dict(self.evidence),
            "impact": self.impact,
            "help": self.help,
            "fix": self.fix and {"title": self.fix.title, "safe": self.fix.is_safe},
        }


def display_path(path: str) -> str:
    """Relative to the working directory when below it, else absolute."""
    absolute, prefix = os.path.abspath(path), os.path.join(os.getcwd(), "")
    return absolute.removeprefix(prefix)


def relative_path(path: str, start: str | os.PathLike[str]) -> str:
    """Absolute where no relative path leads to it, as on another Windows drive."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)


def in_source_order(findings: Iterable[Finding]) -> list[Finding]:
    def key(finding: Finding) -> tuple[bool, str, int, int, int, str, str]:
        where = finding.location or Location("", 0, 0, 0, 0)
        position = (where.path, where.cell or 0, where.line, where.column)
        return (finding.location is None, *position, finding.code, finding.message)

    return sorted(findings, key=key)


def _location_to_dict(location: Location | None) -> dict[str, Any]:
    if location is None:
        return dict.fromkeys(("path", "line", "column", "end_line", "end_column"))
    return {
        "path": display_path(location.path),
        "line": location.line,
        "column": location.column,
        "end_line": location.end_line,
        "end_column": location.end_column,
        **({} if location.cell is None else {"cell": location.cell}),
    }
