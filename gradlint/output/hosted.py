"""What the formats for CI services share: they know only the lines of a repository's files."""

from __future__ import annotations

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gradlint.config.identity import identity_of
from gradlint.core.findings import Finding, Location
from gradlint.results.report_data import ReportData


@dataclass(frozen=True)
class Placed:
    finding: Finding
    path: str
    """For a finding without source, the traced script, or else the repository itself."""
    span: Location | None
    """None where the file has no such lines: in a notebook, or without source."""
    message: str
    """Begins with the place, when `span` cannot give it."""
    fingerprint: str
    """Unique in the report, and the same after lines have moved."""

    @property
    def line(self) -> int:
        return self.span.line if self.span else 1


def placed(report: ReportData) -> Iterator[Placed]:
    seen: Counter[str] = Counter()
    for finding in report.findings:
        where = finding.location
        source = where.path if where else report.summary.get("script")
        path = repository_path(source) if source else "."
        identity = json.dumps(identity_of(finding, path))
        seen[identity] += 1
        digest = hashlib.sha256(f"{identity}{seen[identity]}".encode()).hexdigest()[:32]
        if where:
            message = with_cell(where, finding.message)
        else:
            message = f"{finding.subject}: {finding.message}".removeprefix(": ")
        yield Placed(finding, path, span_of(where), message, digest)


def span_of(location: Location | None) -> Location | None:
    return location if location and location.cell is None else None


def with_cell(location: Location, message: str) -> str:
    if location.cell is None:
        return message
    return f"cell {location.cell}, line {location.line}: {message}"


def repository_path(path: str) -> str:
    """From the root of the checkout, or else the working directory. Absolute if outside."""
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    absolute = Path(os.path.abspath(path))
    for candidate in (Path(os.path.realpath(path)), absolute):
        if candidate.is_relative_to(root):
            return candidate.relative_to(root).as_posix()
    return absolute.as_posix()


def advice(finding: Finding) -> list[str]:
    notes = {"impact": finding.impact, "help": finding.help}
    return [f"{title}: {text}" for title, text in notes.items() if text]
