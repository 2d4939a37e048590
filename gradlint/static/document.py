"""A file's bytes as Python source, and the way back: for locations, and for fixes."""

from __future__ import annotations

import dataclasses
import importlib.util
import io
import re
import tokenize
from collections.abc import Iterable

from gradlint.core.findings import Edit, Finding, Location, Related
from gradlint.static.limits import MAX_SOURCE_BYTES, refuse_size


class Document:
    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.data = path, data
        self.text = self._read()
        self._lines = self.text.split("\n")

    def _read(self) -> str:
        refuse_size(len(self.data), MAX_SOURCE_BYTES)
        return importlib.util.decode_source(self.data)

    def edited(self, edits: Iterable[Edit]) -> bytes:
        """The file with these edits. Its encoding, its line ends and all other lines stay."""
        encoding, _ = tokenize.detect_encoding(io.BytesIO(self.data).readline)
        return apply_edits(self.data.decode(encoding), edits).encode(encoding)

    def locate(self, location: Location) -> Location:
        """From a location in `text` to the one that a user knows."""
        is_known = location.path == self.path and location.line <= len(self._lines)
        text = self._lines[location.line - 1] if is_known else None
        return dataclasses.replace(location, text=text)

    def present(self, finding: Finding) -> Finding:
        return dataclasses.replace(
            finding,
            location=finding.location and self.locate(finding.location),
            related=tuple(Related(self.locate(r.location), r.message) for r in finding.related),
        )


def split_lines(text: str) -> list[str]:
    """With their ends. Unlike `splitlines`, it breaks only where Python does."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    lines = split_lines(text)
    found = re.search(r"\r\n|\r|\n", text)
    newline = found[0] if found else "\n"
    is_unterminated = not text.endswith(("\r", "\n"))
    lines[-1] += newline * is_unterminated
    for edit in sorted(edits, key=lambda edit: edit.start, reverse=True):
        neighbour = lines[min(edit.start, len(lines) - 1)]
        ending = neighbour[len(neighbour.rstrip("\r\n")) :]
        lines[edit.start : edit.end] = [line + ending for line in edit.lines]
    return "".join(lines).removesuffix(newline * is_unterminated)
