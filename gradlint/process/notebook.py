"""A notebook as a program: IPython's syntax becomes Python, line for line.

The tracer sees one module with all the cells in a row, and `present` leads back to the cells.
"""

from __future__ import annotations

import ast
import linecache
import os
import re
from collections.abc import Iterator

from gradlint.core.cells import CellLine, read_cell
from gradlint.core.parsing import parse_quietly
from gradlint.static.notebook import Notebook

MAGIC_FUNCTION = "__magic__"
_TIMERS = ("time", "timeit", "prun", "capture")
_TIMED = re.compile(r"(%(?:time|timeit|prun)\s+(?:-[nrp] ?\d+\s+|-\w\s+)*)(.+)")


class RunnableNotebook(Notebook):
    """Raises OSError, with the reason, if it cannot be run."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            super().__init__(os.path.abspath(path), file.read())
        # Without a time, `checkcache` leaves the entry alone.
        lines = [f"{line}\n" for line in self._lines]
        linecache.cache[self.path] = (len(self.text), None, lines, self.path)

    def cells(self) -> Iterator[tuple[int, ast.Module]]:
        ends = [*self._starts[1:], len(self._lines)]
        for (number, _), start, end in zip(self._cells, self._starts, ends, strict=False):
            yield number, ast.increment_lineno(ast.parse("\n".join(self._lines[start:end])), start)

    def _lines_of(self, number: int, source: str) -> list[CellLine]:
        match self._json:
            case {"metadata": {"kernelspec": {"language": str(name)}}} if not (
                name.lower().startswith("python")
            ):
                raise OSError(f"its language is {name}, not Python")
        try:
            return _translated(source)
        except SyntaxError as error:
            raise OSError(f"cell {number}, line {error.lineno}: {error.msg}") from error
        except (ValueError, RecursionError, MemoryError) as error:
            raise OSError(f"cell {number} is not Python ({error})") from error


def _translated(source: str) -> list[CellLine]:
    cell = read_cell(source, _as_python)
    for magic in cell.magics:
        if magic.name not in _TIMERS:
            header = f"%%{magic.name}{magic.arguments}".strip()
            body = "\n".join(source.split("\n")[magic.line + 1 :])
            call = CellLine("", f"{MAGIC_FUNCTION}({header!r}, {body!r})")
            return [call] + [CellLine("", "")] * (len(cell.lines) - 1)
    parse_quietly(cell.text)
    return cell.lines


def _as_python(before: str, command: str) -> str:
    if not (timed := _TIMED.fullmatch(command)):
        return f"{before}{MAGIC_FUNCTION}({command!r})"
    timer, code = timed.groups()
    if re.match(r"(for|while|with|if)\b", code):
        return before + code
    # Padding in the timer's place keeps the columns of the statement.
    return before + ("" if before.strip() else "if 1:").ljust(len(timer)) + code
