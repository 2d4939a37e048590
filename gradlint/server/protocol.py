"""The messages that the server answers."""

from __future__ import annotations

import logging
import os

from lsprotocol import types as lsp
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from gradlint.server.actions import FIX_ALL, QUICK_FIX, code_actions
from gradlint.server.buffer import Buffer
from gradlint.server.session import Session
from gradlint.version import __version__

_WATCHED = ("**/*.py", "**/pyproject.toml", "**/gradlint.toml")


def serve() -> int:
    """Returns the exit status, which LSP wants to be 1 unless the client asked for a shutdown."""
    # pygls warns of every optional notification that has no handler.
    logging.getLogger("pygls").setLevel(logging.ERROR)
    # With incremental sync, pygls would clamp each range in place to its own idea of the lines.
    server = LanguageServer("gradlint", __version__, lsp.TextDocumentSyncKind.Full)
    session, status = Session(server), 1
    _follow_buffers(server, session)
    _follow_disk(server, session)
    _offer_actions(server, session)

    @server.feature(lsp.SHUTDOWN)
    def shut_down(_: None) -> None:
        nonlocal status
        status = 0

    server.start_io()
    return status


def _follow_buffers(server: LanguageServer, session: Session) -> None:
    @server.feature(lsp.TEXT_DOCUMENT_DID_OPEN)
    def opened(params: lsp.DidOpenTextDocumentParams) -> None:
        item, workspace = params.text_document, server.workspace
        if path := _python_path(item, workspace.root_path):
            session.update(
                Buffer(item.uri, path, item.text, item.version, workspace.position_codec)
            )

    @server.feature(lsp.TEXT_DOCUMENT_DID_CHANGE)
    def changed(params: lsp.DidChangeTextDocumentParams) -> None:
        if buffer := session.buffers.get(params.text_document.uri):
            for change in params.content_changes:
                buffer = buffer.changed(change, params.text_document.version)
            session.update(buffer)

    @server.feature(lsp.TEXT_DOCUMENT_DID_CLOSE)
    def closed(params: lsp.DidCloseTextDocumentParams) -> None:
        session.close(params.text_document.uri)


def _follow_disk(server: LanguageServer, session: Session) -> None:
    @server.feature(lsp.INITIALIZED)
    def ask_for_file_events(_: lsp.InitializedParams) -> None:
        if _supports(server, "did_change_watched_files", "dynamic_registration"):
            watchers = [lsp.FileSystemWatcher(pattern) for pattern in _WATCHED]
            options = lsp.DidChangeWatchedFilesRegistrationOptions(watchers)
            method = lsp.WORKSPACE_DID_CHANGE_WATCHED_FILES
            registration = lsp.Registration("gradlint-files", method, options)
            server.client_register_capability(lsp.RegistrationParams([registration]))

    for method in (
        lsp.TEXT_DOCUMENT_DID_SAVE,
        lsp.WORKSPACE_DID_CHANGE_WATCHED_FILES,
        lsp.WORKSPACE_DID_CHANGE_CONFIGURATION,
    ):
        server.feature(method)(lambda _: session.recheck(session.buffers))


def _offer_actions(server: LanguageServer, session: Session) -> None:
    @server.feature(lsp.TEXT_DOCUMENT_CODE_ACTION, lsp.CodeActionOptions([QUICK_FIX, FIX_ALL]))
    async def offer(params: lsp.CodeActionParams) -> list[lsp.CodeAction]:
        versioned = _supports(server, "workspace_edit", "document_changes")
        actions = await session.consult(
            params.text_document.uri,
            lambda analysis: list(code_actions(analysis, params, versioned=versioned)),
        )
        return actions or []


def _supports(server: LanguageServer, group: str, capability: str) -> bool:
    return bool(getattr(getattr(server.client_capabilities.workspace, group, None), capability, 0))


def _python_path(item: lsp.TextDocumentItem, root: str | None) -> str | None:
    """None for other languages, and for notebook cells, which mean little on their own."""
    is_python = item.language_id == "python"
    if item.uri.startswith("untitled:") and is_python:
        return os.path.abspath(os.path.join(root or os.curdir, "untitled.py"))
    path = to_fs_path(item.uri) if item.uri.startswith("file:") else None
    if path is None or path.lower().endswith(".ipynb") or not (is_python or path.endswith(".py")):
        return None
    return os.path.abspath(path)
