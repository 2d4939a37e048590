"""A notebook as a program: IPython's syntax becomes Python, line for line.

The tracer sees one module with all the cells in a row, and `present` leads back to the cells.
"""

from __future__ import annotations

import ast
import linecache
import os
import re
import textwrap
from collections.abc import Iterator

from gradlint.static.cells import CellLine
from gradlint.static.notebook import Notebook
from gradlint.static.source.module import parse_quietly

MAGIC_FUNCTION = "__magic__"
_CELL_MAGIC = re.compile(r"\s*%%(\w+)(.*)")
_TIMERS = ("time", "timeit", "prun", "capture")
_TIMED = re.compile(r"(\s*)([\w, ]+=\s*)?(%(?:time|timeit|prun)\s+(?:-[nrp] ?\d+\s+|-\w\s+)*)(.+)")
_MAGIC = re.compile(r"(\s*)([\w, ]+=\s*)?((?:[!?]|%[A-Za-z]|(?:pip|conda) \w).*|[\w.]+\?+\s*)")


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
        return [CellLine("", code) for code in self._python_of(number, source).split("\n")]

    def _python_of(self, number: int, source: str) -> str:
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


def _translated(source: str) -> str:
    lines = (textwrap.dedent(source) if source[:1] in " \t" else source).split("\n")
    if magic := _CELL_MAGIC.match(source):
        at = magic[0].count("\n")
        if magic[1] not in _TIMERS:
            body = "\n".join(lines[at + 1 :])
            return f"{MAGIC_FUNCTION}({magic[0].strip()!r}, {body!r})" + "\n" * (len(lines) - 1)
        lines[at] = ""
    # Only what Python refuses is a magic: a line in a string or in brackets may look like one.
    while True:
        try:
            parse_quietly("\n".join(lines))
        except SyntaxError as error:
            at = min(error.lineno or 1, len(lines)) - 1
            if not _translate_line(lines, at):
                raise
        else:
            return "\n".join(lines)


def _translate_line(lines: list[str], at: int) -> bool:
    if timed := _TIMED.fullmatch(lines[at]):
        indent, target, timer, code = timed.groups("")
        # Padding keeps the columns, where the statement allows it.
        is_compound = re.match(r"(for|while|with|if)\b", code)
        padding = "" if is_compound else ("" if target else "if 1:").ljust(len(timer))
        lines[at] = indent + target + padding + code
    elif magic := _MAGIC.fullmatch(lines[at]):
        indent, target, text = magic.groups("")
        for following in range(at + 1, len(lines)):
            if not text.endswith("\\"):
                break
            text, lines[following] = text[:-1] + lines[following], ""
        lines[at] = f"{indent}{target}{MAGIC_FUNCTION}({text.strip()!r})"
    else:
        return False
    return True
