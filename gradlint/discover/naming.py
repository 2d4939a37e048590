"""The name under which a file is imported, and the folder that it is imported from."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

_PROJECT_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")
_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+(\.*)(\w*)", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    path: str
    module: str
    root: str | None
    """The folder that must be on `sys.path`; None if Python finds the module by itself."""


def source_at(path: str) -> Source:
    file = Path(os.path.abspath(path))
    root = _root_of(file)
    return Source(str(file), module_name(file.relative_to(root)), str(root))


def module_name(relative: Path, package: str = "") -> str:
    parts = [package, *relative.parent.parts, "" if relative.stem == "__init__" else relative.stem]
    return ".".join(filter(None, parts)) or relative.stem


def _root_of(file: Path) -> Path:
    """A folder without `__init__.py` may be a namespace package, or just a folder."""
    roots = _possible_roots(file)
    searched = {Path(os.path.abspath(entry)) for entry in sys.path} - {Path.cwd()}
    # A checkout such as `my-repo` may have a stray `__init__.py`.
    packages = [n + 1 for n, f in enumerate(roots[:-1]) if _is_package(f) and f.name.isidentifier()]
    innermost = next((n for n, folder in enumerate(roots) if not _is_package(folder)), 0)
    for depth, folder in enumerate(roots):
        if depth >= innermost and (folder in searched or folder.name == "src"):
            return roots[max(depth, _depth_imported(file, roots))]
    depth = max(packages, default=0)
    files = [file, roots[depth - 1] / "__init__.py"] if depth else [file]
    return roots[max(depth, *(_depth_imported(each, roots) for each in files))]


def _possible_roots(file: Path) -> list[Path]:
    """From the file's own folder up to its project's, while each can be part of a dotted name."""
    roots = []
    for folder in file.parents:
        roots.append(folder)
        is_project = any((folder / mark).exists() for mark in _PROJECT_MARKS)
        is_top = folder == Path.cwd() or is_project
        if not folder.name or "." in folder.name:
            break
        if not _is_package(folder) and (is_top or not folder.name.isidentifier()):
            break
    return roots


def _depth_imported(file: Path, roots: list[Path]) -> int:
    """How many of the folders above the file its own imports treat as packages."""
    try:
        imports = _IMPORT.findall(file.read_bytes())
    except OSError:
        return 0
    names = [os.fsencode(folder.name) for folder in roots[:-1]]
    depths = [roots.index(file.parent) + len(dots) for dots, _ in imports if dots]
    for name in {name for dots, name in imports if not dots and name in names}:
        depth = names.index(name)
        # In `mnist/train.py`, `import mnist` means `mnist/mnist.py` if there is one.
        beside = roots[depth] / os.fsdecode(name)
        if not (beside.is_dir() or beside.with_suffix(".py").exists()):
            depths.append(depth + 1)
    return min(max(depths, default=0), len(roots) - 1)


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()
