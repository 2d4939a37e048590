"""Applies a file's fixes, one at a time, keeping only those that leave it better."""

from __future__ import annotations

import difflib
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from gradlint.config import Settings
from gradlint.core.findings import display_path
from gradlint.static.checker import Checker, FileResult, open_document
from gradlint.static.document import split_lines
from gradlint.static.fixes.vetting import is_better


@dataclass
class Repair:
    path: str
    original: bytes
    data: bytes
    result: FileResult
    """The result of checking the repaired `data`."""
    count: int = 0

    def diff(self) -> str:
        name = display_path(self.path)
        before, after = (open_document(self.path, data).text for data in (self.original, self.data))
        lines = difflib.unified_diff(split_lines(before), split_lines(after), name, name)
        return "".join(
            line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
            for line in lines
        )

    def save(self) -> None:
        """Replace the file in one step, so that no failure leaves half of it."""
        target = os.path.realpath(self.path)
        if not os.access(target, os.W_OK):
            raise PermissionError(0, "it is read-only")
        handle, draft = tempfile.mkstemp(dir=os.path.dirname(target), suffix=".tmp")
        try:
            with open(handle, "wb") as file:
                file.write(self.data)
            shutil.copymode(target, draft)
            os.replace(draft, target)
        except BaseException:
            os.unlink(draft)
            raise


def repair(
    path: str,
    data: bytes,
    settings: Settings,
    *,
    unsafe: bool,
    new_checker: Callable[[], Checker] = Checker,
) -> Repair:
    def check(data: bytes) -> FileResult:
        return new_checker().check(path, settings, data, vets_fixes=False)

    state = Repair(path, data, data, check(data))
    while _improve(state, check, unsafe):
        state.count += 1
    if any(finding.fix for finding in state.result.findings):
        state.result = new_checker().check(path, settings, state.data)
    return state


def _improve(state: Repair, check: Callable[[bytes], FileResult], unsafe: bool) -> bool:
    # Scaling comes last: a wrong factor may be only the symptom of another fault.
    for finding in sorted(state.result.findings, key=lambda f: f.code.startswith("GL1")):
        if finding.fix is None or not (finding.fix.is_safe or unsafe):
            continue
        data = open_document(state.path, state.data).edited(finding.fix.edits)
        result = check(data)
        if is_better(finding, state.result.findings, result.findings):
            state.data, state.result = data, result
            return True
    return False
