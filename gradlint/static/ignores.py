"""What git ignores. Git itself is asked; where it cannot answer, the ignore files are read."""

from __future__ import annotations

import itertools
import os
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

# A hook is started with these, and they would hold for every folder that git is asked about.
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class Ignores:
    """Ignores nothing."""

    def within(self, folder: str, names: Collection[str]) -> Ignores:
        """What holds for the entries of a folder, which have these names."""
        return self

    def covers(self, path: str, is_folder: bool) -> bool:
        return False


def ignores_around(named: str) -> Ignores:
    """What the repository around a named folder ignores, unless it ignores that very folder."""
    folders = [named]
    while not os.path.exists(os.path.join(folders[0], ".git")):
        if os.path.dirname(folders[0]) == folders[0]:
            return _Patterns()
        folders.insert(0, os.path.dirname(folders[0]))
    if len(folders) == 1:
        return _Patterns()
    if listing := _ask_git(named):
        return listing
    patterns = _Patterns().plus(folders[0], ".git/info/exclude")
    for outer, inner in itertools.pairwise(folders):
        patterns = patterns.plus(outer, ".gitignore")
        if patterns.covers(inner, is_folder=True):
            return _Patterns()
    return patterns


def _of_repository(root: str) -> Ignores:
    return _ask_git(root) or _Patterns().plus(root, ".git/info/exclude").plus(root, ".gitignore")


@dataclass(frozen=True)
class _Listing(Ignores):
    kept: Collection[str]
    """The files that are tracked or could be added, and the folders on the way to them."""

    def within(self, folder: str, names: Collection[str]) -> Ignores:
        return _of_repository(folder) if ".git" in names else self

    def covers(self, path: str, is_folder: bool) -> bool:
        return _comparable(path) not in self.kept


def _ask_git(folder: str) -> _Listing | None:
    """None if git is missing, refuses the repository, or keeps nothing in the folder."""
    import subprocess

    # The monitor is a program of the repository's choice, and `check` runs none of its code.
    command = ["git", "-C", folder, "-c", "core.fsmonitor=", "ls-files", "-z"]
    command += ["--cached", "--others", "--exclude-standard"]
    environment = {key: value for key, value in os.environ.items() if key not in _OF_ONE_REPOSITORY}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    kept, top = set(), _comparable(folder)
    for name in os.fsdecode(done.stdout).split("\0")[:-1]:
        path = _comparable(os.path.normpath(os.path.join(folder, name)))
        while len(path) > len(top) and path not in kept:
            kept.add(path)
            path = os.path.dirname(path)
    return _Listing(kept) if kept else None


def _comparable(path: str) -> str:
    """Where the file system has several spellings for a name, git's may not be the one on disk."""
    is_lenient = sys.platform in ("darwin", "win32")
    return unicodedata.normalize("NFC", path).casefold() if is_lenient else path


_Glob = Callable[[str], object] | None
"""Matches one name. None stands for `**`."""


@dataclass(frozen=True)
class _Pattern:
    """Pathspec lets a pattern for a folder match all that is below it, which is wrong once there
    are negations. So it is given one name at a time."""

    globs: tuple[_Glob, ...]
    is_anchored: bool
    is_negated: bool
    wants_folder: bool

    def matches(self, names: Sequence[str], is_folder: bool) -> bool:
        if self.wants_folder and not is_folder:
            return False
        return _match(self.globs, names if self.is_anchored else names[-1:])


def _match(globs: Sequence[_Glob], names: Sequence[str]) -> bool:
    if not globs or not names:
        return not globs and not names
    if globs[0] is None:
        return len(globs) == 1 or any(_match(globs[1:], names[n:]) for n in range(len(names)))
    return bool(globs[0](names[0])) and _match(globs[1:], names[1:])


def _parse(line: str) -> _Pattern | None:
    """None for a comment, and for what is no valid pattern, which git passes over too."""
    from pathspec import GitIgnoreSpec

    text = re.sub(r"(?<!\\) +$", "", line).removeprefix("!")
    body = text.removesuffix("/")
    parts = re.split(r"\\?/", body.removeprefix("/"))
    if line.startswith("#") or not all(parts):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `re` warns of sets such as `[[a]`.
            globs = tuple(
                None if part == "**" else GitIgnoreSpec.from_lines([f"/{part}"]).match_file
                for part in parts
            )
    except (ValueError, re.error):
        return None
    return _Pattern(globs, "/" in body, line.startswith("!"), text.endswith("/"))


@dataclass(frozen=True)
class _Patterns(Ignores):
    files: tuple[tuple[str, list[_Pattern]], ...] = ()
    """Each ignore file's folder and patterns. Whatever takes precedence comes first."""

    def plus(self, folder: str, name: str) -> _Patterns:
        path = os.path.join(folder, name)
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return self
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            patterns = [each for line in file.read().split("\n") if (each := _parse(line))]
        return _Patterns(((os.path.join(folder, ""), patterns[::-1]), *self.files))

    def within(self, folder: str, names: Collection[str]) -> Ignores:
        if ".git" in names:
            return _of_repository(folder)
        return self.plus(folder, ".gitignore") if ".gitignore" in names else self

    def covers(self, path: str, is_folder: bool) -> bool:
        for folder, patterns in self.files:
            names = path.removeprefix(folder).split(os.sep)
            for pattern in patterns:
                if pattern.matches(names, is_folder):
                    return not pattern.is_negated
        return False
