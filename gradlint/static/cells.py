"""A notebook's cell as plain Python, line for line, by IPython's rules."""

from __future__ import annotations

import re
from typing import NamedTuple

from gradlint.static.filter import may_define_functions
from gradlint.static.source.module import parse_quietly

_PROMPTS = (
    (re.compile(r"[ \t]*>>>(?: |$)"), re.compile(r"[ \t]*(?:>>>|\.\.\.)(?: |$)")),
    (re.compile(r"[ \t]*In \[\d+\]: ?"), re.compile(r"[ \t]*(?:In \[\d+\]|\.{3,}): ?")),
)
_CELL_MAGIC = re.compile(r"%%(\w+)")
_RUNS_PYTHON = re.compile(r"%%(?:time|timeit|capture|prun|debug|python3?|pypy)\b")
_OTHER_LANGUAGE = re.compile(
    r"%%(?:markdown|html|HTML|latex|svg|SVG|js|javascript|bash|sh|sx|system|script|cmd|perl|ruby"
    r"|python2|R|sql|cython|(?:writefile|file)(?!.*\.py\b))\b"
)
_ESCAPE = re.compile(r"[ \t]*[!?%,;/]")
_HELP = re.compile(r"[ \t]*[\w.*\[\]-]+\?\??[ \t]*$")
_TOKEN = re.compile(
    r"""
    \#[^\n]*
    | (?P<long>'''|\"\"\") (?:\\.|[^\\])*? (?P=long)
    | (?P<short>['"]) (?:\\.|[^\\\n])*? (?P=short)
    | \\\n
    | (?P<open>[(\[{]) | (?P<close>[)\]}]) | (?P<end>\n)
    | (?P<assigned>=[ \t]*(?:!|%%?[^\W\d]))
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMAND = re.compile(r"(?:\\\n|[^\n])*\n")


class CellLine(NamedTuple):
    margin: str
    """The prompt and the indentation that were taken off."""
    code: str


def as_python(source: str) -> list[CellLine]:
    """Magics become `pass`. A cell in another language is left blank."""
    lines = [CellLine("", code) for code in source.split("\n")]
    if _parses(lines):
        return lines
    blank = [CellLine("", "")] * len(lines)
    lines = _dedented(_without_prompts(lines))
    is_python = True
    for number, line in enumerate(lines):
        if _OTHER_LANGUAGE.match(line.code):
            return blank
        if _CELL_MAGIC.match(line.code):
            is_python &= bool(_RUNS_PYTHON.match(line.code))
            lines[number] = CellLine("", "")
        elif line.code.strip():
            break
    lines = _dedented(lines)
    codes = _without_magics("".join(f"{line.code}\n" for line in lines)).split("\n")
    lines = [CellLine(line.margin, code) for line, code in zip(lines, codes, strict=False)]
    # A broken cell matters, and is reported, only if a Function may be in it.
    is_kept = _parses(lines) or (is_python and may_define_functions(_encoded(source)))
    return lines if is_kept else blank


def _encoded(source: str) -> bytes:
    return source.encode(errors="replace")


def _parses(lines: list[CellLine]) -> bool:
    try:
        parse_quietly("\n".join(line.code for line in lines))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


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


def _without_magics(text: str) -> str:
    """Only a statement can be a magic: within brackets or a string, `!=` and `%` are Python."""
    statements, start = [], 0
    while start < len(text):
        end, is_magic = _statement_at(text, start)
        statement = text[start:end]
        if is_magic:
            indent = statement.removesuffix(statement.lstrip(" \t"))
            statement = f"{indent}pass" + "\n" * statement.count("\n")
        statements.append(statement)
        start = end
    return "".join(statements)


def _statement_at(text: str, start: int) -> tuple[int, bool]:
    """Where the statement ends, and whether it is a magic."""

    def command_from(position: int) -> tuple[int, bool]:
        command = _COMMAND.match(text, position)
        return command.end() if command else len(text), True

    if _ESCAPE.match(text, start) or _HELP.match(text, start, text.index("\n", start)):
        return command_from(start)
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += bool(token["open"]) - bool(token["close"])
        if depth <= 0 and token["assigned"]:
            return command_from(token.start())
        if depth <= 0 and token["end"]:
            return token.end(), False
    return len(text), False
