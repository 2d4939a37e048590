import asyncio
import collections
import re
import sys

import pytest
from lsprotocol import types as lsp
from pygls.lsp.client import LanguageClient


class Editor:
    """pygls's own client, talking to `gradlint server` over stdio."""

    def __init__(self, folder):
        self.folder, self.texts, self.versions = folder, {}, collections.Counter()
        self.alerts, self.registrations = [], []
        self._loop, self.client = asyncio.new_event_loop(), LanguageClient("editor", "1")
        self._published = collections.defaultdict(asyncio.Queue)
        on = self.client.feature
        on(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda p: self._published[p.uri].put_nowait(p))
        on(lsp.WINDOW_SHOW_MESSAGE)(lambda p: self.alerts.append(p.message))
        on(lsp.CLIENT_REGISTER_CAPABILITY)(lambda p: self.registrations.extend(p.registrations))

    def wait(self, awaitable):
        return self._loop.run_until_complete(asyncio.wait_for(awaitable, 60))

    def start(self, capabilities):
        self.wait(self.client.start_io(sys.executable, "-m", "gradlint", "server", "--stdio"))
        params = lsp.InitializeParams(capabilities=capabilities, root_uri=self.folder.as_uri())
        self.wait(self.client.initialize_async(params))
        self.client.initialized(lsp.InitializedParams())
        return self

    def stop(self):
        self.wait(self.client.shutdown_async(None))
        self.client.exit(None)
        self.wait(self.client.stop())
        self._loop.close()
        assert self.client._server.returncode == 0

    def uri(self, name):
        return name if ":" in name else (self.folder / name).as_uri()

    def diagnostics(self, name):
        """The next that are published for the latest version."""
        while True:
            published = self.wait(self._published[self.uri(name)].get())
            if published.version == self.versions[name]:
                return list(published.diagnostics)

    def open(self, name, text):
        self.texts[name] = text
        item = lsp.TextDocumentItem(self.uri(name), "python", self.versions[name], text)
        self.client.text_document_did_open(lsp.DidOpenTextDocumentParams(item))
        return self.diagnostics(name)

    def close(self, name):
        document = lsp.TextDocumentIdentifier(self.uri(name))
        self.client.text_document_did_close(lsp.DidCloseTextDocumentParams(document))
        return self.diagnostics(name)

    def send(self, name, text, span=None):
        self.versions[name] += 1
        if span is None:
            self.texts[name], change = text, lsp.TextDocumentContentChangeWholeDocument(text)
        else:
            before, _, after = self.split(name, span)
            self.texts[name] = before + text + after
            change = lsp.TextDocumentContentChangePartial(range=span, text=text)
        document = lsp.VersionedTextDocumentIdentifier(self.versions[name], self.uri(name))
        self.client.text_document_did_change(lsp.DidChangeTextDocumentParams(document, [change]))

    def change(self, name, text, span=None):
        self.send(name, text, span)
        return self.diagnostics(name)

    def write(self, name, text):
        (self.folder / name).write_text(text)
        event = lsp.FileEvent(self.uri(name), lsp.FileChangeType.Changed)
        self.client.workspace_did_change_watched_files(lsp.DidChangeWatchedFilesParams([event]))

    def actions(self, name, span, only=None):
        document = lsp.TextDocumentIdentifier(self.uri(name))
        params = lsp.CodeActionParams(document, span, lsp.CodeActionContext([], only))
        return list(self.wait(self.client.text_document_code_action_async(params)))

    def apply(self, name, action):
        changes = action.edit.document_changes
        (edit,) = changes[0].edits if changes else action.edit.changes[self.uri(name)]
        return self.change(name, edit.new_text, edit.range)

    def split(self, name, span):
        """The text before, in and after a range, counted in UTF-16 as an editor counts."""
        lines = [line.encode("utf-16-le") for line in re.split(r"(?<=\n)", self.texts[name])]
        start, end = (
            sum(map(len, lines[: at.line])) + 2 * at.character for at in (span.start, span.end)
        )
        units = b"".join(lines)
        return [part.decode("utf-16-le") for part in (units[:start], units[start:end], units[end:])]


@pytest.fixture
def start_editor(tmp_path):
    editors = []

    def start(**capabilities):
        editors.append(Editor(tmp_path).start(lsp.ClientCapabilities(**capabilities)))
        return editors[-1]

    yield start
    for editor in editors:
        editor.stop()


@pytest.fixture
def editor(start_editor):
    return start_editor()
