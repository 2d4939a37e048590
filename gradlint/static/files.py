"""Which files a `check` covers."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gradlint.config import Settings, settings_for
from gradlint.static.ignores import Ignores, ignores_around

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
            if os.path.isdir(path):
                ignores = ignores_around(path) if self.respect_gitignore else Ignores()
                found |= dict.fromkeys(self._walk(path, ignores))
            else:
                found[path] = None
        return list(found)

    def leaves_out(self, named: str) -> bool:
        return self.force_exclude and self._excludes(named, settings_for(named))

    def _excludes(self, path: str, settings: Settings) -> bool:
        if self.exclude and Settings(root=os.getcwd(), exclude=self.exclude).excludes(path):
            return True
        return settings.excludes(path)

    def _walk(self, folder: str, ignores: Ignores) -> Iterator[str]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            # Checking the folder as a file turns the failure into a finding.
            yield folder
            return
        settings = settings_for(folder)
        if settings.respect_gitignore:
            ignores = ignores.within(folder, [entry.name for entry in entries])
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            wanted = _holds_source(entry) if is_folder else entry.name.lower().endswith(_SUFFIXES)
            if not wanted or self._excludes(entry.path, settings):
                continue
            if settings.respect_gitignore and ignores.covers(entry.path, is_folder):
                continue
            if is_folder:
                yield from self._walk(entry.path, ignores)
            # Unlike the entry's own test, this one takes a loop of links for a broken link.
            elif os.path.isfile(entry.path) if entry.is_symlink() else entry.is_file():
                yield entry.path


def _holds_source(folder: os.DirEntry[str]) -> bool:
    if folder.name.startswith(".") or folder.name in _NEVER_SOURCE:
        return False
    return not os.path.exists(os.path.join(folder.path, "pyvenv.cfg"))
