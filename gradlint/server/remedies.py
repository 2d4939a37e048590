"""What the user can do about a finding. Each edit is tried before it is offered."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from gradlint.core.findings import Edit, Finding
from gradlint.server.analysis import Analysis
from gradlint.static.checker import FileResult
from gradlint.static.document import apply_edits

_OPENING = re.compile(r"#\s*gradlint\s*:\s*")
_SCALE = re.compile(r"\bscale\s*=\s*[^\s,;]*")
_ABOUT_INPUT = "GL0"


class Remedy(NamedTuple):
    title: str
    text: str
    """The whole buffer afterwards."""
    is_preferred: bool = False


def remedies(finding: Finding, analysis: Analysis) -> Iterator[Remedy]:
    if fix := finding.fix:
        text = apply_edits(analysis.buffer.text, fix.edits)
        caution = "" if fix.is_safe else " (can change the gradient)"
        yield Remedy(f"Fix {finding.code}: {fix.title}{caution}", text, fix.is_safe)
    if finding.line is None or finding.code.startswith(_ABOUT_INPUT):
        return
    advised = finding.evidence.get("declaration")
    if advised and (header := _header_line(finding, analysis.result)):
        for declaration in dict.fromkeys((advised, "surrogate")):
            if declared := _commented(finding, analysis, header, declaration):
                title = f"Declare `{finding.subject}` as deliberate: # gradlint: {declaration}"
                yield Remedy(title, declared)
                break
    if ignored := _commented(finding, analysis, finding.line, f"ignore[{finding.code}]"):
        yield Remedy(f"Ignore {finding.code} on this line", ignored)


def _header_line(finding: Finding, result: FileResult) -> int | None:
    """Several Functions may share a name: the finding is in the last one that starts above it."""
    lines = [line for name, line in result.headers if name == finding.subject]
    above = [line for line in lines if line <= (finding.line or 0)]
    return max(above, default=min(lines, default=None))


def _commented(finding: Finding, analysis: Analysis, line: int, directive: str) -> str | None:
    """The buffer with the directive at that line, if that makes the finding go."""
    buffer = analysis.buffer
    for lines in _placements(buffer.lines[line - 1].rstrip("\r\n"), directive):
        text = apply_edits(buffer.text, [Edit(line - 1, line, lines)])
        if _is_settled(finding, analysis.result, analysis.result_for(text)):
            return text
    return None


def _placements(line: str, directive: str) -> Iterator[tuple[str, ...]]:
    # Only the first `gradlint:` of a comment is read, so one that is there must be extended.
    if opening := _OPENING.search(line):
        head, items = line[: opening.end()], line[opening.end() :]
        if _SCALE.match(directive) and _SCALE.search(items):
            yield (head + _SCALE.sub(directive, items, count=1),)
        yield (f"{head}{directive}, {items}",)
    elif not _may_end_in_string(line):
        yield (f"{line.rstrip()}  # gradlint: {directive}",)
    indent = line[: len(line) - len(line.lstrip())]
    yield (f"{indent}# gradlint: {directive}", line)


def _may_end_in_string(line: str) -> bool:
    return any(line.count(quotes) % 2 for quotes in ('"""', "'''"))


def _is_settled(finding: Finding, before: FileResult, after: FileResult) -> bool:
    def count(result: FileResult, prefix: str) -> int:
        return sum(each.code.startswith(prefix) for each in result.findings)

    is_gone = count(after, finding.code) < count(before, finding.code)
    return is_gone and count(after, _ABOUT_INPUT) <= count(before, _ABOUT_INPUT)
