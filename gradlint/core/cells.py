"""Reads a notebook's cell by IPython's rules, line for line, for both checking and running it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from gradlint.core.parsing import is_python

_PROMPTS = (
    (re.compile(r"[ \t]*>>>(?: |$)"), re.compile(r"[ \t]*(?:>>>|\.\.\.)(?: |$)")),
    (re.compile(r"[ \t]*In \[\d+\]: ?"), re.compile(r"[ \t]*(?:In \[\d+\]|\.{3,}): ?")),
)
_CELL_MAGIC = re.compile(r"%%(\w+)(.*)")
_ESCAPE = re.compile(r"[ \t]*(?:[!?%,;/]|(?:pip|conda) \w)")
_HELP = re.compile(r"[ \t]*[\w.*\[\]-]+\?\??[ \t]*$")
_TOKEN = re.compile(
    r"""
    \#[^\n]*
    | (?P<long>'''|\"\"\") (?:\\.|[^\\])*? (?P=long)
    | (?P<short>['"]) (?:\\.|[^\\\n])*? (?P=short)
    | \\\n
    | (?P<open>[(\[{]) | (?P<close>[)\]}]) | (?P<end>\n)
    | (?P<assigned>=[ \t]*(?=!|%%?[^\W\d]))
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMAND = re.compile(r"(?:\\\n|[^\n])*\n?")


class CellLine(NamedTuple):
    margin: str
    """The prompt and the indentation that were taken off."""
    code: str


class CellMagic(NamedTuple):
    name: str
    arguments: str
    line: int
    """Counted from zero."""


class Cell(NamedTuple):
    magics: list[CellMagic]
    """The `%%` lines that open the cell, which are blank in `lines`."""
    lines: list[CellLine]

    @property
    def text(self) -> str:
        return "\n".join(line.code for line in self.lines)


Translation = Callable[[str, str], str]
"""Gives one line of Python for a line magic or a shell command, from what stands before it (the
indentation, and any `name = `) and from the command itself."""


def read_cell(source: str, translate: Translation) -> Cell:
    lines = [CellLine("", code) for code in source.split("\n")]
    if is_python(source):
        return Cell([], lines)
    lines, magics = _dedented(_without_prompts(lines)), []
    for number, line in enumerate(lines):
        if magic := _CELL_MAGIC.match(line.code):
            magics.append(CellMagic(magic[1], magic[2], number))
            lines[number] = CellLine("", "")
        elif line.code.strip():
            break
    lines = _dedented(lines)
    codes = _translated("".join(f"{line.code}\n" for line in lines), translate).split("\n")
    pairs = zip(lines, codes, strict=False)
    return Cell(magics, [CellLine(line.margin, code) for line, code in pairs])


def _without_prompts(lines: list[CellLine]) -> list[CellLine]:
    opening = [line.code for line in lines if line.code.strip()][:2]
    for first, prompt in _PROMPTS:
        if any(map(first.match, opening)):
            return [_cut(line, m[0]) if (m := prompt.match(line.code)) else line for line in lines]
    return lines


def _dedented(lines: list[CellLine]) -> list[CellLine]:
    first = next((line.code for line in lines if line.code.strip()[:1] not in ("", "#")), "")
    indent = first.removesuffix(first.lstrip(" \t"))
    return [_cut(line, indent) if line.code.startswith(indent) else line for line in lines]


def _cut(line: CellLine, margin: str) -> CellLine:
    return CellLine(line.margin + margin, line.code.removeprefix(margin))


def _translated(text: str, translate: Translation) -> str:
    statements, start = [], 0
    while start < len(text):
        end, is_command = _python_from(text, start)
        statement = text[start:end]
        if is_command and (command := _COMMAND.match(text, end)):
            joined = command[0].replace("\\\n", "").strip()
            statement = translate(statement, joined) + "\n" * command[0].count("\n")
            end = command.end()
        statements.append(statement)
        start = end
    return "".join(statements)


def _python_from(text: str, start: int) -> tuple[int, bool]:
    """Where the Python of a statement ends, and whether a command follows it.

    Only a statement can be a command: within brackets or a string, `!=` and `%` are Python.
    """
    line = text[start : text.index("\n", start)]
    if _ESCAPE.match(line) or _HELP.match(line):
        return start + len(line) - len(line.lstrip(" \t")), True
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += bool(token["open"]) - bool(token["close"])
        if depth <= 0 and (token["assigned"] or token["end"]):
            return token.end(), bool(token["assigned"])
    return len(text), False
