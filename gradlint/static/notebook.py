"""A Jupyter notebook, checked as one module and reported by cell."""

from __future__ import annotations

import bisect
import dataclasses
import json
import re
from collections.abc import Iterable

from gradlint.core.cells import CellLine, read_cell
from gradlint.core.findings import Edit, Finding, Location
from gradlint.core.parsing import is_python
from gradlint.static.document import Document, apply_edits, split_lines
from gradlint.static.filter import may_define_functions
from gradlint.static.limits import MAX_SOURCE_BYTES, refuse_size

_RUNS_PYTHON = ("time", "timeit", "capture", "prun", "debug", "python", "python3", "pypy")
_OTHER_LANGUAGE = re.compile(
    r"(?:markdown|html|HTML|latex|svg|SVG|js|javascript|bash|sh|sx|system|script|cmd|perl|ruby"
    r"|python2|R|sql|cython|(?:writefile|file)(?!.*\.py\b))\b"
)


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
        lines: list[CellLine] = []
        for number, source in self._cells:
            self._starts.append(len(lines))
            lines += self._lines_of(number, re.sub(r"\r\n?", "\n", source))
        self._margins = [line.margin for line in lines]
        return "\n".join(line.code for line in lines) + "\n"

    def _lines_of(self, number: int, source: str) -> list[CellLine]:
        """The cell as plain Python. A cell in another language is left blank."""
        cell = read_cell(source, lambda before, command: f"{before}...")
        blank = [CellLine("", "")] * len(cell.lines)
        if any(_OTHER_LANGUAGE.match(magic.name + magic.arguments) for magic in cell.magics):
            return blank
        # A broken cell matters, and is reported, only if a Function may be in it.
        runs_python = all(magic.name in _RUNS_PYTHON for magic in cell.magics)
        matters = runs_python and may_define_functions(source.encode(errors="replace"))
        return cell.lines if matters or is_python(cell.text) else blank

    def _margin_at(self, line_index: int) -> str:
        return self._margins[min(line_index, len(self._margins) - 1)]

    def _cell_at(self, line_index: int) -> int:
        return max(bisect.bisect_right(self._starts, line_index) - 1, 0)

    def locate(self, location: Location) -> Location:
        # A trace may borrow a place from `check`, which has put it in its cell already.
        if location.path != self.path or not self._cells or location.cell is not None:
            return location
        cell = self._cell_at(location.line - 1)
        margin, text = self._margin_at(location.line - 1), super().locate(location).text
        return dataclasses.replace(
            location,
            text=text and margin + text,
            column=location.column + len(margin),
            end_column=location.end_column + len(self._margin_at(location.end_line - 1)),
            line=location.line - self._starts[cell],
            end_line=location.end_line - self._starts[cell],
            cell=self._cells[cell][0],
        )

    def present(self, finding: Finding) -> Finding:
        def in_cell(mention: re.Match[str]) -> str:
            line = int(mention[1])
            cell = self._cell_at(line - 1)
            is_elsewhere = cell != self._cell_at((finding.line or line) - 1)
            where = f" of cell {self._cells[cell][0]}" if is_elsewhere else ""
            return f"line {line - self._starts[cell]}{where}"

        message = re.sub(r"(?<=on )line (\d+)", in_cell, finding.message)
        return super().present(dataclasses.replace(finding, message=message))

    def edited(self, edits: Iterable[Edit]) -> bytes:
        notebook = json.loads(self.data)
        for edit in sorted(edits, key=lambda edit: edit.start, reverse=True):
            index = self._cell_at(edit.start)
            cell, start = notebook["cells"][self._cells[index][0] - 1], self._starts[index]
            lines = tuple(self._margin_at(edit.start) + line for line in edit.lines)
            shifted = Edit(edit.start - start, edit.end - start, lines)
            source = apply_edits("".join(cell["source"]), [shifted])
            cell["source"] = source if isinstance(cell["source"], str) else split_lines(source)
        return _formatted_like(self.data, notebook)


def _formatted_like(original: bytes, notebook: object) -> bytes:
    before = original.decode()
    indent = re.search(r'\n([ \t]+)"', before)
    text = json.dumps(notebook, indent=indent[1] if indent else None, ensure_ascii=before.isascii())
    text = text.replace("\n", "\r\n") if "\r\n" in before else text
    return (before[: before.index("{")] + text + before[before.rindex("}") + 1 :]).encode()
