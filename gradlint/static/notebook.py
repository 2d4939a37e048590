"""A Jupyter notebook, checked as one module and reported by cell."""

from __future__ import annotations

import bisect
import dataclasses
import json
import re
from collections.abc import Iterable

from gradlint.findings import Edit, Finding, Location
from gradlint.static.document import Document, apply_edits, split_lines
from gradlint.static.filter import may_define_functions
from gradlint.static.limits import MAX_SOURCE_BYTES, refuse_size
from gradlint.static.source.module import parse_quietly

_MAGIC = re.compile(r"^([ \t]*)(?:[\w, ]+=\s*)?(?:[!?]|%%?[A-Za-z]).*$|^([ \t]*)[\w.]+\?+$", re.M)


class Notebook(Document):
    def _read(self) -> str:
        try:
            self._json = json.loads(self.data)
            self._cells = [
                (number, "".join(cell["source"]))
                for number, cell in enumerate(self._json["cells"], 1)
                if cell["cell_type"] == "code"
            ]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise OSError(f"it is not a Jupyter notebook of format 4 ({error})") from error
        refuse_size(sum(len(source) for _, source in self._cells), MAX_SOURCE_BYTES)
        self._starts: list[int] = []
        lines: list[str] = []
        for number, source in self._cells:
            self._starts.append(len(lines))
            lines += self._python_of(number, re.sub(r"\r\n?", "\n", source)).split("\n")
        return "\n".join(lines) + "\n"

    def _python_of(self, number: int, source: str) -> str:
        return _as_python(source)

    def _cell_at(self, line_index: int) -> int:
        return max(bisect.bisect_right(self._starts, line_index) - 1, 0)

    def locate(self, location: Location) -> Location:
        if location.path != self.path or not self._cells:
            return location
        cell = self._cell_at(location.line - 1)
        return dataclasses.replace(
            super().locate(location),
            line=location.line - self._starts[cell],
            end_line=location.end_line - self._starts[cell],
            cell=self._cells[cell][0],
        )

    def present(self, finding: Finding) -> Finding:
        def in_cell(mention: re.Match[str]) -> str:
            line = int(mention[1])
            return f"line {line - self._starts[self._cell_at(line - 1)]}"

        message = re.sub(r"(?<=on )line (\d+)", in_cell, finding.message)
        return super().present(dataclasses.replace(finding, message=message))

    def edited(self, edits: Iterable[Edit]) -> bytes:
        notebook = json.loads(self.data)
        for edit in sorted(edits, key=lambda edit: edit.start, reverse=True):
            index = self._cell_at(edit.start)
            cell, start = notebook["cells"][self._cells[index][0] - 1], self._starts[index]
            shifted = Edit(edit.start - start, edit.end - start, edit.lines)
            source = apply_edits("".join(cell["source"]), [shifted])
            cell["source"] = source if isinstance(cell["source"], str) else split_lines(source)
        return _formatted_like(self.data, notebook)


def _as_python(source: str) -> str:
    """The same number of lines, without magics. A cell in another language is left blank."""
    for candidate in (source, _MAGIC.sub(r"\1\2pass", source)):
        try:
            parse_quietly(candidate)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        return candidate
    # A broken cell matters, and is reported, only if a Function may be in it.
    return candidate if may_define_functions(source.encode()) else "\n" * source.count("\n")


def _formatted_like(original: bytes, notebook: object) -> bytes:
    before = original.decode()
    indent = re.search(r'\n([ \t]+)"', before)
    text = json.dumps(notebook, indent=indent[1] if indent else None, ensure_ascii=before.isascii())
    text = text.replace("\n", "\r\n") if "\r\n" in before else text
    return (before[: before.index("{")] + text + before[before.rindex("}") + 1 :]).encode()
