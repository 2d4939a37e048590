"""The time from an edit to its diagnostics in `gradlint server`, against a cold `check` of the
same text.

Usage: python benchmarks/server_latency.py
"""

import asyncio
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

from lsprotocol import types as lsp
from pygls.lsp.client import LanguageClient
from timing import best_times, model_source

GRADLINT = [sys.executable, "-m", "gradlint"]
REPEATS = 9
SOURCE = model_source(800, functions=5)
FAULTY = SOURCE.replace("return ctx.gain *", "return 99 * ctx.gain *", 1)
# Each edit writes a number that the server has not seen. It proves a formula right with one trial,
# but wrong only with all of them, so the text after the edit decides the cost.
EDITS = {
    "a layer": (False, lambda n: SOURCE.replace("4 * width", f"{n} * width", 1)),
    "a layer, beside a wrong Function": (True, lambda n: FAULTY.replace("4 * w", f"{n} * w", 1)),
    "a right Function": (
        False,
        lambda n: SOURCE.replace("gain = gain", f"gain = gain * {n} / {n}", 1),
    ),
    "a wrong Function's backward": (True, lambda n: FAULTY.replace("99 *", f"{n} *")),
    "a wrong Function's forward": (
        True,
        lambda n: FAULTY.replace("return gain", f"return {n} * gain", 1),
    ),
}


async def main(path):
    client, published = LanguageClient("benchmark", "1"), asyncio.Queue()
    client.feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda p: published.put_nowait(p))
    await client.start_io(*GRADLINT, "server")
    await client.initialize_async(lsp.InitializeParams(lsp.ClientCapabilities()))
    item = lsp.TextDocumentItem(path.as_uri(), "python", 0, FAULTY)
    client.text_document_did_open(lsp.DidOpenTextDocumentParams(item))
    await published.get()
    versions = itertools.count(5)
    print("800 lines, 5 Functions; medians. The target is under 0.25x.")
    for name, (is_wrong, edited) in EDITS.items():
        warm, cold = [], []
        # They take turns, so noise hits both alike.
        for version in itertools.islice(versions, REPEATS):
            path.write_text(text := edited(version))
            cold.append(best_times({"cold": [*GRADLINT, "check", str(path)]}, 1)["cold"][1])
            document = lsp.VersionedTextDocumentIdentifier(version, item.uri)
            change = lsp.TextDocumentContentChangeWholeDocument(text)
            started = time.perf_counter()
            client.text_document_did_change(lsp.DidChangeTextDocumentParams(document, [change]))
            found = (await published.get()).diagnostics
            warm.append(time.perf_counter() - started)
            assert bool(found) == is_wrong, found
        edit, check = (1000 * statistics.median(times) for times in (warm, cold))
        print(f"editing {name}: {edit:.0f} ms, {edit / check:.2f}x a cold check ({check:.0f} ms)")
    await client.shutdown_async(None)
    client.exit(None)
    await client.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch, "model.py")))
