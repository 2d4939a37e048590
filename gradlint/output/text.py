"""What the formats for people share."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Iterable

from gradlint.core.findings import Finding, Location, Severity, display_path

BOLD, BLUE = "1", "1;34"
SEVERITY_STYLES = {Severity.ERROR: "1;31", Severity.WARNING: "1;33", Severity.NOTE: "1;36"}


def paint(text: str, style: str, color: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if color else text


def harmless(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive the terminal."""
    return "".join(
        char if char.isprintable() else ascii(char)[1:-1] for char in text.replace("\t", "    ")
    )


def encodable(text: str, encoding: str = "utf-8") -> str:
    """Spell out what the encoding lacks, such as the stray bytes of a file name."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def width(text: str) -> int:
    """The terminal columns that `harmless(text)` fills."""
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in harmless(text)
        if not unicodedata.combining(char)
    )


def position(location: Location) -> str:
    cell = "" if location.cell is None else f":cell {location.cell}"
    return harmless(f"{display_path(location.path)}{cell}:{location.line}:{location.column}")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def tally(findings: Iterable[Finding]) -> str:
    """For example "1 error, 2 notes"."""
    counts = Counter(finding.severity for finding in findings)
    parts = [counted(counts[severity], severity.value) for severity in Severity if counts[severity]]
    return ", ".join(parts) or "no findings"
