"""Entries of the `functions` table that match nothing, as after a typo or a move.

A run sees only some of the Functions, so an entry is held against the source as well.
"""

from __future__ import annotations

import ast
import contextlib
import fnmatch
import functools
import importlib.util
import itertools
import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from gradlint.config import ConfigError, Settings, is_pattern
from gradlint.core.names import did_you_mean
from gradlint.static.files import Discovery


class _Unreadable(Exception):
    """The entry may name a class whose source cannot be read."""


def unmatched_entries(
    settings: Settings, seen: Collection[str] = (), *, has_environment: bool = True
) -> dict[str, str]:
    """Each such entry, with a warning. `seen` holds the Functions that a run knows of.

    Without the program's environment, as under pre-commit, an unknown package may yet exist.
    """
    project = functools.cache(lambda: [*map(Path, Discovery().files([settings.root]))])
    found = {}
    for entry in settings.functions:
        top, *rest = entry.split(".")
        # Ops, and the classes of a script, get their names only as the program runs.
        if entry in seen or fnmatch.filter(seen, entry) or "::" in entry or top == "__main__":
            continue
        with contextlib.suppress(_Unreadable, ConfigError):
            places = _installed(top)
            if fnmatch.filter(names := _classes(places, rest), entry):
                continue
            if is_pattern(top):
                names += _classes(_tops(project()), ["*"])
            else:
                places += (own := _named(top, project()))
                names += _classes(own, rest)
            is_bare = not (rest or is_pattern(top))
            if (has_environment or places or is_bare) and not fnmatch.filter(names, entry):
                hint = _hint(entry, [*seen, *names])
                found[entry] = f'`functions."{entry}"` matches no Function{hint}'
    return found


def _hint(entry: str, names: list[str]) -> str:
    namesakes = [name for name in names if name.rpartition(".")[2] == entry.rpartition(".")[2]]
    return did_you_mean(entry, namesakes, 0) or did_you_mean(entry, names, 0.8)


def _installed(top: str) -> list[Path]:
    """Finding a top-level name imports nothing."""
    with contextlib.suppress(ImportError, ValueError):
        if top.isidentifier() and (spec := importlib.util.find_spec(top)):
            return [Path(each) for each in spec.submodule_search_locations or [spec.origin or top]]
    return []


def _named(top: str, files: list[Path]) -> list[Path]:
    """Any folder may be on the program's path."""
    folders = {folder for file in files for folder in file.parents if folder.name == top}
    return [*folders, *(file for file in files if file.stem == top)]


def _tops(files: list[Path]) -> set[Path]:
    def top_of(path: Path) -> Path:
        return top_of(path.parent) if (path.parent / "__init__.py").exists() else path

    return set(map(top_of, files))


def _classes(places: Iterable[Path], rest: list[str]) -> list[str]:
    """The qualified names in these modules and packages, as far down as `rest` leads."""
    names: list[str] = []
    for place in places:
        module, ahead = place.stem, list(rest)
        while ahead and (below := _submodule(place, ahead[0])):
            module, place = f"{module}.{ahead.pop(0)}", below
        if not place.is_dir():
            names += _defined_in(place, module)
            continue
        for file in (
            place.rglob("*.py") if any(map(is_pattern, ahead)) else place.glob("__init__.py")
        ):
            parts = file.relative_to(place).with_suffix("").parts
            names += _defined_in(file, ".".join((module, *parts)).removesuffix(".__init__"))
    return names


def _submodule(package: Path, name: str) -> Path | None:
    if not (name.isidentifier() and package.is_dir()):
        return None
    found = itertools.chain([package / name, package / f"{name}.py"], package.glob(f"{name}.*"))
    return next(filter(os.path.exists, found), None)


def _defined_in(file: Path, module: str) -> Iterator[str]:
    if file.suffix != ".py":
        raise _Unreadable
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _classes_below(ast.parse(file.read_bytes()), module)
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        raise _Unreadable from error


def _classes_below(node: ast.AST, prefix: str) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
            name = f"{prefix}.{child.name}"
            yield from [name] if isinstance(child, ast.ClassDef) and child.bases else []
            yield from _classes_below(child, name)
        elif not isinstance(child, ast.expr):
            yield from _classes_below(child, prefix)
