"""From what the user typed to source files. Nothing is imported."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from gradlint.config import Settings, settings_for
from gradlint.core.names import did_you_mean
from gradlint.discover.naming import Source, module_name, source_at
from gradlint.static.files import Discovery


class BadTarget(Exception):
    """The message says which target is wrong, and why."""


@dataclass(frozen=True)
class Target:
    text: str
    sources: tuple[Source, ...]
    is_single: bool
    """One module that was named, not those of a folder or package."""
    attribute: str | None = None
    """The `Name` of `module:Name`."""


def configured_at(path: str) -> str:
    """The nearest configuration governs a file; without one, or if it is installed, ours."""
    return path if not _is_installed(path) and settings_for(path).root else os.getcwd()


def resolve(text: str, exclude: tuple[str, ...] = ()) -> Target:
    if os.path.isdir(text):
        return Target(text, tuple(map(source_at, _files(text, exclude))), is_single=False)
    if os.path.exists(text):
        return Target(text, (_file(text),), is_single=True)
    place, colon, attribute = text.rpartition(":")
    if colon and _is_dotted(attribute) and not attribute.endswith(".py"):
        if os.path.isfile(place):
            return Target(text, (_file(place),), True, attribute)
        if place.endswith(":"):
            raise BadTarget(f"`{text}` names no module; give the module that registers the op")
        spec, root = _locate(place)
        if spec.origin is None:
            raise BadTarget(f"`{place}` has no `__init__.py`, so it cannot define `{attribute}`")
        return Target(text, (Source(spec.origin, place, root),), True, attribute)
    spec, root = _locate(text)
    if spec.submodule_search_locations is None:
        return Target(text, (Source(str(spec.origin), text, root),), is_single=True)
    sources = [
        Source(path, module_name(Path(path).relative_to(folder), text), root)
        for folder in map(os.path.abspath, spec.submodule_search_locations)
        for path in _files(folder, exclude)
    ]
    return Target(text, tuple(sources), is_single=False)


def submodule_defining(package: Source, name: str) -> str | None:
    """Where a class is, for a `package:Name` that the package does not export."""
    folder, file = os.path.split(package.path)
    definition = re.compile(rb"^class\s+%b\b" % re.escape(name.encode()), re.MULTILINE)
    for path in map(Path, _files(folder, ()) if file == "__init__.py" else ()):
        with contextlib.suppress(OSError):
            if path.name != file and definition.search(path.read_bytes()):
                return module_name(path.absolute().relative_to(folder), package.module)
    return None


def _file(path: str) -> Source:
    if not (path.endswith(".py") and os.path.isfile(path)):
        advice = "; `gradlint trace` runs notebooks" * path.lower().endswith(".ipynb")
        raise BadTarget(f"cannot import {path}: it is not a `.py` file{advice}")
    return source_at(path)


def _files(folder: str, exclude: tuple[str, ...]) -> list[str]:
    is_installed = _is_installed(folder)
    discovery = _Installed(exclude, respect_gitignore=False) if is_installed else Discovery(exclude)
    return [path for path in discovery.files([folder]) if path.endswith(".py")]


class _Installed(Discovery):
    """Patterns start at `site-packages`, so that one for `.venv` hides no package that is named."""

    def _excludes(self, path: str, settings: Settings) -> bool:
        inside = path.rpartition(f"-packages{os.sep}")[2]
        return super()._excludes(os.path.abspath(inside), settings_for(os.curdir))


def _is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(os.path.abspath(path)).parts)


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _locate(name: str) -> tuple[ModuleSpec, str | None]:
    if name.endswith(".py") or os.sep in name or "/" in name:
        raise BadTarget(f"there is no file or folder {name}")
    if not _is_dotted(name):
        raise BadTarget(f"{name!r} is not a file, a folder, a module or `module:Name`")
    top, *inner = name.split(".")
    spec, root = _top_level(top)
    for depth, part in enumerate(inner, 1):
        folders, owner = list(spec.submodule_search_locations or ()), name.split(".")[:depth]
        if (found := _find(part, folders)) is None:
            hint = did_you_mean(part, [each.name for each in pkgutil.iter_modules(folders)])
            rest = ".".join(inner[depth - 1 :])
            hint = hint or f"; for a Function, write `{'.'.join(owner)}:{rest}`"
            raise BadTarget(f"`{'.'.join(owner)}` has no module `{part}`{hint}")
        spec = found
    return spec, root


def _top_level(name: str) -> tuple[ModuleSpec, str | None]:
    """As `python -m` would find it, or else in the project, which need not be installed."""
    local = list(_local_roots())
    spec = _find(name, [os.getcwd(), *sys.path, *local])
    if spec is None or spec.origin is None:
        # An editable install may have a finder of its own.
        other = None if name == "__main__" else importlib.util.find_spec(name)
        if other is not None and other.has_location:
            return other, None
    if spec is None:
        raise BadTarget(
            f"`{name}` is not a file or a folder, nor a module that {sys.executable} can import"
        )
    place = next(iter(spec.submodule_search_locations or ()), str(spec.origin))
    return spec, os.path.dirname(os.path.abspath(place))


def _local_roots() -> Iterator[str]:
    for folder in filter(None, (os.getcwd(), settings_for(os.curdir).root)):
        yield from (folder, os.path.join(folder, "src"))


def _find(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(name, folders)
    if spec is not None and spec.origin is None:
        # A namespace package's own list of folders would follow `sys.path`.
        portions = dict.fromkeys(os.path.abspath(os.path.join(each, name)) for each in folders)
        spec.submodule_search_locations = list(filter(os.path.isdir, portions))
    return spec
