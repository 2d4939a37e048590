"""Workflow commands, which GitHub Actions turns into annotations."""

from __future__ import annotations

import re

from gradlint.core.findings import Severity
from gradlint.output.hosted import Placed, advice, placed
from gradlint.output.text import harmless
from gradlint.results.report_data import ReportData

_COMMANDS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.NOTE: "notice"}
_IN_MESSAGE = {ord("%"): "%25", ord("\r"): "%0D", ord("\n"): "%0A"}
_IN_PROPERTY = {**_IN_MESSAGE, ord(":"): "%3A", ord(","): "%2C"}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def render(report: ReportData, color: bool) -> str:
    return "".join(map(_command, placed(report)))


def _command(entry: Placed) -> str:
    finding, span = entry.finding, entry.span
    properties: dict[str, object] = {}
    # The log shows only the message, so that repeats the place.
    place = ""
    if finding.location:
        properties |= {"file": entry.path, "line": entry.line}
        place = f"{entry.path}:{span.line}:{span.column}: " if span else f"{entry.path}: "
    if span and span.line == span.end_line:
        properties |= {"col": span.column, "endLine": span.end_line, "endColumn": span.end_column}
    elif span:
        properties["endLine"] = span.end_line  # GitHub refuses columns across lines.
    properties["title"] = f"gradlint {finding.code} ({finding.name})"
    listed = ",".join(f"{key}={_escaped(value, _IN_PROPERTY)}" for key, value in properties.items())
    message = "\n".join([f"{place}{finding.code} {entry.message}", *advice(finding)])
    return f"::{_COMMANDS[finding.severity]} {listed}::{_escaped(message, _IN_MESSAGE)}\n"


def _escaped(value: object, escapes: dict[int, str]) -> str:
    return _CONTROLS.sub(lambda control: harmless(control[0]), str(value).translate(escapes))
