"""Remedies as LSP code actions."""

from __future__ import annotations

from collections.abc import Iterator

from lsprotocol import types as lsp

from gradlint.server.analysis import Analysis
from gradlint.server.buffer import Buffer
from gradlint.server.diagnostics import diagnostic
from gradlint.server.remedies import remedies

QUICK_FIX, FIX_ALL = "quickfix", "source.fixAll.gradlint"


def code_actions(
    analysis: Analysis, params: lsp.CodeActionParams, *, versioned: bool
) -> Iterator[lsp.CodeAction]:
    """With `versioned` edits, the editor refuses one that was made for an older text."""
    buffer, findings, only = analysis.buffer, analysis.result.findings, params.context.only
    for finding in findings if not only or _is_asked_for(QUICK_FIX, params) else ():
        shown = diagnostic(finding, buffer)
        start, end = shown.range.start.line, shown.range.end.line
        if start <= params.range.end.line and params.range.start.line <= end:
            for remedy in remedies(finding, analysis):
                yield lsp.CodeAction(
                    title=remedy.title,
                    kind=QUICK_FIX,
                    diagnostics=[shown],
                    is_preferred=remedy.is_preferred,
                    edit=_edit(buffer, remedy.text, versioned),
                )
    has_fixes = any(finding.fix and finding.fix.is_safe for finding in findings)
    text = analysis.with_safe_fixes() if has_fixes and _is_asked_for(FIX_ALL, params) else None
    if text is not None and text != buffer.text:
        edit = _edit(buffer, text, versioned)
        yield lsp.CodeAction(title="Apply gradlint's safe fixes", kind=FIX_ALL, edit=edit)


def _is_asked_for(kind: str, params: lsp.CodeActionParams) -> bool:
    return any(f"{kind}.".startswith(asked + ".") for asked in params.context.only or ())


def _edit(buffer: Buffer, text: str, versioned: bool) -> lsp.WorkspaceEdit:
    edit = buffer.edit_to(text)
    if not versioned:
        return lsp.WorkspaceEdit(changes={buffer.uri: [edit]})
    document = lsp.OptionalVersionedTextDocumentIdentifier(uri=buffer.uri, version=buffer.version)
    return lsp.WorkspaceEdit(document_changes=[lsp.TextDocumentEdit(document, [edit])])
