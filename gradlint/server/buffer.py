"""An editor's text, and positions in it.

pygls's own documents also end a line at a form feed or U+2028, which neither LSP nor Python does.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from dataclasses import dataclass

from lsprotocol import types as lsp
from pygls.workspace import PositionCodec

from gradlint.core.findings import Location
from gradlint.static.document import split_lines

BOM = "\ufeff"


@dataclass(frozen=True)
class Buffer:
    uri: str
    path: str
    text: str
    version: int | None
    codec: PositionCodec

    @functools.cached_property
    def lines(self) -> list[str]:
        """With their ends. The last has none, so it may be empty."""
        lines = split_lines(self.text)
        return lines if self.text and self.text[-1] not in "\r\n" else [*lines, ""]

    @property
    def source(self) -> str:
        """The text as Python reads it."""
        return self.text.removeprefix(BOM).replace("\r\n", "\n").replace("\r", "\n")

    def changed(self, change: lsp.TextDocumentContentChangeEvent, version: int) -> Buffer:
        text = change.text
        if isinstance(change, lsp.TextDocumentContentChangePartial):
            start, end = self._offset(change.range.start), self._offset(change.range.end)
            text = self.text[:start] + text + self.text[end:]
        return dataclasses.replace(self, text=text, version=version)

    def range_of(self, location: Location) -> lsp.Range:
        return lsp.Range(
            self._position(location.line - 1, location.column - 1),
            self._position(location.end_line - 1, location.end_column - 1),
        )

    def edit_to(self, text: str) -> lsp.TextEdit:
        """An edit that gives `text`, and spares the lines at both ends that stay the same."""
        old, new = self.lines, dataclasses.replace(self, text=text).lines
        head = _alike(old[:-1], new[:-1])
        tail = _alike(old[head:][::-1], new[head:][::-1])
        end = lsp.Position(len(old) - tail, 0) if tail else self._position(len(old), 0)
        return lsp.TextEdit(
            lsp.Range(lsp.Position(head, 0), end), "".join(new[head : len(new) - tail])
        )

    def _position(self, line: int, column: int) -> lsp.Position:
        if line >= len(self.lines):
            line, column = len(self.lines) - 1, len(self.lines[-1])
        text = self.lines[line].rstrip("\r\n")
        column += line == 0 and text.startswith(BOM)
        return lsp.Position(line, self.codec.client_num_units(text[:column]))

    def _offset(self, position: lsp.Position) -> int:
        before = sum(map(len, self.lines[: position.line]))
        text = "".join(self.lines[position.line : position.line + 1]).rstrip("\r\n")
        ends = itertools.accumulate(map(self.codec.client_num_units, text))
        return before + sum(end <= position.character for end in ends)


def _alike(first: list[str], second: list[str]) -> int:
    """How many leading lines the two share."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
