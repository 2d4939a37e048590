"""Findings as LSP diagnostics."""

from __future__ import annotations

from pathlib import Path

from lsprotocol import types as lsp

from gradlint.core.findings import Finding, Location, Severity
from gradlint.rules import unused_ignore
from gradlint.server.buffer import Buffer

_SEVERITIES = {
    Severity.ERROR: lsp.DiagnosticSeverity.Error,
    Severity.WARNING: lsp.DiagnosticSeverity.Warning,
    Severity.NOTE: lsp.DiagnosticSeverity.Information,
}


def diagnostic(finding: Finding, buffer: Buffer) -> lsp.Diagnostic:
    related = [
        lsp.DiagnosticRelatedInformation(_locate(each.location, buffer), each.message)
        for each in finding.related
    ]
    return lsp.Diagnostic(
        range=buffer.range_of(finding.location or Location(buffer.path, 1, 1, 1, 1)),
        message=finding.message + (f"\nhelp: {finding.help}" if finding.help else ""),
        severity=_SEVERITIES[finding.severity],
        code=finding.code,
        source="gradlint",
        tags=[lsp.DiagnosticTag.Unnecessary] if finding.code == unused_ignore.RULE.code else None,
        related_information=related or None,
    )


def _locate(location: Location, buffer: Buffer) -> lsp.Location:
    if location.path != buffer.path:
        path = Path(location.path)
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            text = ""
        buffer = Buffer(path.as_uri(), location.path, text, None, buffer.codec)
    return lsp.Location(buffer.uri, buffer.range_of(location))
