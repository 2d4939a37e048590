"""SARIF 2.1.0, with all that GitHub's code scanning requires."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gradlint.catalog import Rule, all_rules
from gradlint.core.findings import Location
from gradlint.output.hosted import Placed, placed, repository_path, span_of, with_cell
from gradlint.output.text import encodable
from gradlint.results.report_data import ReportData
from gradlint.version import __version__

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_MAX_DESCRIPTION = 1024
_MAX_RELATED = 100


def render(report: ReportData, color: bool) -> str:
    codes = sorted({finding.code for finding in report.findings})
    rules = [_rule(all_rules()[code]) for code in codes]
    run = {
        "tool": {"driver": {"name": "gradlint", "version": __version__, "rules": rules}},
        "automationDetails": {"id": _category(report)},
        "invocations": [_invocation(report.summary.get("incomplete"))],
        "columnKind": "unicodeCodePoints",
        "results": [_result(entry, codes) for entry in placed(report)],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _category(report: ReportData) -> str:
    """An upload replaces the last one of its category, so each pass and script has its own."""
    if "nodes" not in report.summary:
        return "gradlint/check/"
    if "tested" in report.summary:
        return "gradlint/test/"
    script = report.summary.get("script")
    return f"gradlint/trace/{encodable(repository_path(script))}/" if script else "gradlint/trace/"


def _invocation(problem: str | None) -> dict[str, Any]:
    notifications = [{"level": "error", "message": _message(problem)}] if problem else []
    return {"executionSuccessful": not problem, "toolExecutionNotifications": notifications}


def _rule(rule: Rule) -> dict[str, Any]:
    doc = rule.doc.strip()
    prose = " ".join(re.split(r"^(?:#|```)", doc, maxsplit=1, flags=re.MULTILINE)[0].split())
    if len(prose) > _MAX_DESCRIPTION:
        prose = prose[: _MAX_DESCRIPTION - 3] + "..."
    return {
        "id": rule.code,
        "name": rule.name,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": prose},
        "help": {"text": doc, "markdown": doc},
        "defaultConfiguration": {"level": rule.severity.value},
        "properties": {"tags": ["correctness"]},
    }


def _result(entry: Placed, codes: list[str]) -> dict[str, Any]:
    finding = entry.finding
    location = _location(entry.path, entry.span)
    if finding.subject:
        location["logicalLocations"] = [{"name": encodable(finding.subject)}]
    related = [
        {
            "id": number,
            **_location(repository_path(each.location.path), span_of(each.location)),
            "message": _message(with_cell(each.location, each.message)),
        }
        for number, each in enumerate(finding.related[:_MAX_RELATED], 1)
    ]
    return {
        "ruleId": finding.code,
        "ruleIndex": codes.index(finding.code),
        "level": finding.severity.value,
        "message": _message(entry.message),
        "locations": [location],
        "relatedLocations": related,
        # GitHub computes `primaryLocationLineHash` itself, and warns of any other value.
        "partialFingerprints": {"gradlintIdentity/v1": entry.fingerprint},
        "properties": {"impact": encodable(finding.impact), "help": encodable(finding.help)},
    }


def _location(path: str, span: Location | None) -> dict[str, Any]:
    uri = Path(path).as_uri() if os.path.isabs(path) else quote(os.fsencode(path))
    span = span or Location(path, 1, 1, 1, 1)
    region = {
        "startLine": span.line,
        "startColumn": span.column,
        "endLine": span.end_line,
        "endColumn": span.end_column,
    }
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}


def _message(text: str) -> dict[str, str]:
    """Even plain text has links and placeholders in SARIF; users' text must make neither."""
    if "](" in text:
        text = re.sub(r"[\\\[\]]", r"\\\g<0>", text)
    if re.search(r"\{\d+\}", text):
        text = re.sub(r"[{}]", r"\g<0>\g<0>", text)
    return {"text": encodable(text)}
