"""One buffer through the static pass.

Each analysis reads the configuration and the imported files anew, so nothing can go stale.
"""

from __future__ import annotations

import gc
import importlib
import os
import re
from collections.abc import Iterable

from gradlint import config
from gradlint.catalog import all_rules
from gradlint.server.buffer import Buffer
from gradlint.static.checker import Checker, FileResult
from gradlint.static.derive import memo
from gradlint.static.repair import repair

_CODING_COMMENT = re.compile(r"\A(\ufeff?(?:[^\r\n]*(?:\r\n?|\n))??[ \t\f]*#[^\r\n]*?coding)([:=])")
_MASK = "\N{ZERO WIDTH SPACE}"


class Analysis:
    def __init__(self, buffer: Buffer, open_buffers: Iterable[Buffer]) -> None:
        self.buffer = buffer
        self._unsaved = {each.path: each.source for each in open_buffers}
        self.config_problem: str | None = None
        config.refresh()
        try:
            self._settings = config.settings_for(buffer.path)
        except config.ConfigError as error:
            self._settings, self.config_problem = config.Settings(), str(error)
        self.result, checker = FileResult(), self._new_checker()
        is_installed = {"site-packages", "dist-packages"} & set(buffer.path.split(os.sep))
        if not (is_installed or self._settings.excludes(buffer.path)):
            self.result = checker.check(buffer.path, self._settings, _encode(buffer.text))
        self.paths_read = checker.paths_read

    def result_for(self, text: str) -> FileResult:
        """What would be found if the buffer held `text`."""
        return self._new_checker().check(
            self.buffer.path, self._settings, _encode(text), vets_fixes=False
        )

    def with_safe_fixes(self) -> str:
        path, data = self.buffer.path, _encode(self.buffer.text)
        fixed = repair(path, data, self._settings, unsafe=False, new_checker=self._new_checker)
        return _decode(fixed.data)

    def _new_checker(self) -> Checker:
        return Checker(self._unsaved)


def load_the_pass() -> None:
    """Do the imports that the first Function would wait for, and prepare for many checks."""
    memo.VERDICTS.capacity, memo.DERIVATIVES.capacity = 2000, 8000
    all_rules()
    for name in ("interpreter.explore", "derive.verdict", "source.discover", "fixes.rewriting"):
        importlib.import_module(f"gradlint.static.{name}")
    # Or each full collection, in the middle of some check, would walk all of these modules.
    gc.collect()
    gc.freeze()


def _encode(text: str) -> bytes:
    """The editor has decoded the text already, so a `coding:` comment must not be obeyed."""
    return _CODING_COMMENT.sub(rf"\1{_MASK}\2", text).encode(errors="surrogatepass")


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass").replace(f"coding{_MASK}", "coding", 1)
