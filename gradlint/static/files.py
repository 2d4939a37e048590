"""Which files a `check` covers."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradlint.config import Settings, settings_for

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

    _Ignores = list[tuple[str, GitIgnoreSpec]]

_SUFFIXES = (".py", ".ipynb")
_NEVER_SOURCE = frozenset({"__pycache__", "__pypackages__", "node_modules", "site-packages"})


@dataclass(frozen=True)
class Discovery:
    exclude: tuple[str, ...] = ()
    """Patterns beyond the configuration's, relative to the working directory."""
    force_exclude: bool = False
    """Apply the patterns to files that are named, too."""
    respect_gitignore: bool = True

    def files(self, paths: Iterable[str]) -> list[str]:
        """Named files as they are, and the source files below named folders, each once."""
        found: dict[str, None] = {}
        for path in map(os.path.abspath, paths):
            if self.leaves_out(path):
                continue
            is_folder = os.path.isdir(path)
            found |= dict.fromkeys(self._walk(path, _inherited(path)) if is_folder else [path])
        return list(found)

    def leaves_out(self, named: str) -> bool:
        return self.force_exclude and self._excludes(named, settings_for(named))

    def _excludes(self, path: str, settings: Settings) -> bool:
        if self.exclude and Settings(root=os.getcwd(), exclude=self.exclude).excludes(path):
            return True
        return settings.excludes(path)

    def _walk(self, folder: str, ignores: _Ignores) -> Iterator[str]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            # Checking the folder as a file turns the failure into a finding.
            yield folder
            return
        settings = settings_for(folder)
        if not (self.respect_gitignore and settings.respect_gitignore):
            ignores = []
        elif any(entry.name == ".gitignore" for entry in entries):
            ignores = ignores + _ignores_in(folder, ".gitignore")
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            wanted = _holds_source(entry) if is_folder else entry.name.endswith(_SUFFIXES)
            if not wanted or self._excludes(entry.path, settings):
                continue
            if _ignored(entry.path + "/" * is_folder, ignores):
                continue
            if is_folder:
                yield from self._walk(entry.path, ignores)
            elif entry.is_file():
                yield entry.path


def _holds_source(folder: os.DirEntry[str]) -> bool:
    if folder.name.startswith(".") or folder.name in _NEVER_SOURCE:
        return False
    return not os.path.exists(os.path.join(folder.path, "pyvenv.cfg"))


def _inherited(named: str) -> _Ignores:
    """What the repository around a named folder ignores, unless it ignores that very folder."""
    folder = named
    ignores: _Ignores = []
    while not os.path.exists(os.path.join(folder, ".git")):
        if os.path.dirname(folder) == folder:
            return []
        folder = os.path.dirname(folder)
        ignores = _ignores_in(folder, ".gitignore") + ignores
    ignores = _ignores_in(folder, ".git/info/exclude") + ignores
    return [] if folder != named and _ignored(named + "/", ignores) else ignores


def _ignores_in(folder: str, name: str) -> _Ignores:
    if not os.path.isfile(os.path.join(folder, name)):
        return []
    from pathspec import GitIgnoreSpec

    with open(os.path.join(folder, name), encoding="utf-8-sig", errors="replace") as file:
        # Git passes over a line that is not a valid pattern, such as a lone backslash.
        lines = [line for line in file.read().splitlines() if line != "!" and line[-1:] != "\\"]
    return [(folder, GitIgnoreSpec.from_lines(lines))]


def _ignored(path: str, ignores: _Ignores) -> bool:
    for folder, spec in reversed(ignores):
        verdict = spec.check_file(path[len(folder) + 1 :]).include
        if verdict is not None:
            return verdict
    return False
