"""The open buffers, and the work of keeping their diagnostics current."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lsprotocol import types as lsp
from pygls.lsp.server import LanguageServer

from gradlint.server.analysis import Analysis, load_the_pass
from gradlint.server.buffer import Buffer
from gradlint.server.diagnostics import diagnostic

T = TypeVar("T")


class Session:
    """Checks start at once, with no timer. Edits that arrive during one share the next."""

    def __init__(self, server: LanguageServer) -> None:
        self.buffers: dict[str, Buffer] = {}
        self._server = server
        self._analyses: dict[str, Analysis] = {}
        self._outdated: dict[str, None] = {}
        """URIs, with the most urgent last."""
        self._task: asyncio.Task[None] | None = None
        # One thread: the pass is not reentrant, and messages must be read while it runs.
        self._worker = ThreadPoolExecutor(1)
        self._worker.submit(load_the_pass)

    def update(self, buffer: Buffer) -> None:
        self.buffers[buffer.uri] = buffer
        self.recheck([*self._readers_of(buffer), buffer.uri])

    def close(self, uri: str) -> None:
        if (buffer := self.buffers.pop(uri, None)) is not None:
            self._analyses.pop(uri, None)
            self._outdated.pop(uri, None)
            self._publish(buffer, [])
            self.recheck(self._readers_of(buffer))

    def recheck(self, uris: Iterable[str]) -> None:
        for uri in uris:
            self._outdated.pop(uri, None)
            self._outdated[uri] = None
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._catch_up())

    async def consult(self, uri: str, question: Callable[[Analysis], T]) -> T | None:
        """Ask something of the analysis of a buffer as it is now."""
        while self._task is not None and not self._task.done():
            # Unlike a plain `await`, this does not pass a request's cancellation on to the task.
            await asyncio.wait([self._task])
        analysis = self._analyses.get(uri)
        return None if analysis is None else await self._run(lambda: question(analysis))

    def _readers_of(self, buffer: Buffer) -> list[str]:
        """A buffer that has no analysis yet may be reading it right now."""
        return [
            uri
            for uri in self.buffers
            if uri not in self._analyses or buffer.path in self._analyses[uri].paths_read
        ]

    async def _catch_up(self) -> None:
        while self._outdated:
            uri, _ = self._outdated.popitem()
            await self._check(self.buffers[uri])

    async def _check(self, buffer: Buffer) -> None:
        open_buffers = list(self.buffers.values())
        analysis = await self._run(lambda: Analysis(buffer, open_buffers))
        if self.buffers.get(buffer.uri) is not buffer or buffer.uri in self._outdated:
            return
        if analysis is None:
            self._analyses.pop(buffer.uri, None)
            self._publish(buffer, [])
            return
        known = {None, *(each.config_problem for each in self._analyses.values())}
        if analysis.config_problem not in known:
            self._alert(f"gradlint is using its default settings: {analysis.config_problem}")
        for error in analysis.result.internal_errors:
            message = f"A fault in gradlint kept it from checking {error}"
            self._server.window_log_message(lsp.LogMessageParams(lsp.MessageType.Error, message))
        self._analyses[buffer.uri] = analysis
        self._publish(buffer, [diagnostic(each, buffer) for each in analysis.result.findings])

    async def _run(self, work: Callable[[], T]) -> T | None:
        try:
            return await asyncio.wrap_future(self._worker.submit(work))
        except Exception as error:
            self._server.window_log_message(
                lsp.LogMessageParams(lsp.MessageType.Error, traceback.format_exc())
            )
            self._alert(f"gradlint failed with {type(error).__name__}: {error}")
            return None

    def _publish(self, buffer: Buffer, diagnostics: list[lsp.Diagnostic]) -> None:
        self._server.text_document_publish_diagnostics(
            lsp.PublishDiagnosticsParams(
                uri=buffer.uri, diagnostics=diagnostics, version=buffer.version
            )
        )

    def _alert(self, message: str) -> None:
        self._server.window_show_message(lsp.ShowMessageParams(lsp.MessageType.Error, message))
