"""Which files a `check` covers."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from gradlint.config import settings_for

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

    _Ignores = list[tuple[str, GitIgnoreSpec]]

_NEVER_SOURCE = frozenset({"__pycache__", "__pypackages__", "node_modules", "site-packages"})


def python_files(paths: Iterable[str]) -> list[str]:
    """Named files as they are, and the Python files below named folders, each once."""
    found: dict[str, str] = {}
    for path in paths:
        for file in _walk(os.path.abspath(path), []) if os.path.isdir(path) else [path]:
            found.setdefault(os.path.abspath(file), file)
    return list(found)


def _walk(folder: str, ignores: _Ignores) -> Iterator[str]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        # Checking the folder as a file turns the failure into a finding.
        yield folder
        return
    if any(entry.name == ".gitignore" and entry.is_file() for entry in entries):
        ignores = [*ignores, (folder, _read_gitignore(folder))]
    settings = settings_for(folder)
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        wanted = _holds_source(entry) if is_folder else entry.name.endswith(".py")
        if not wanted or settings.excludes(entry.path):
            continue
        if _ignored(entry.path + "/" * is_folder, ignores):
            continue
        if is_folder:
            yield from _walk(entry.path, ignores)
        elif entry.is_file():
            yield entry.path


def _holds_source(folder: os.DirEntry[str]) -> bool:
    if folder.name.startswith(".") or folder.name in _NEVER_SOURCE:
        return False
    return not os.path.exists(os.path.join(folder.path, "pyvenv.cfg"))


def _read_gitignore(folder: str) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    with open(os.path.join(folder, ".gitignore"), encoding="utf-8", errors="replace") as file:
        return GitIgnoreSpec.from_lines(file)


def _ignored(path: str, ignores: _Ignores) -> bool:
    for folder, spec in reversed(ignores):
        verdict = spec.check_file(path[len(folder) + 1 :]).include
        if verdict is not None:
            return verdict
    return False
