"""Tells the data that a run fetched or prepared, which stays, from its products, which go.

A three-step checkpoint, a lock or a half-filled output folder can break the next run. Removing a
download wastes time, and removing part of a data set breaks the next run too.
"""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Mapping

from gradlint.undo.history import Change, state_of

_COSTLY_BYTES = 2**20
_MARKER_BYTES = 64
"""Enough for a process id and a host name."""
_CACHE_VARIABLES = (
    "HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE TORCH_HOME TORCH_EXTENSIONS_DIR "
    "TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR XDG_CACHE_HOME"
).split()


def data_among(changes: Mapping[str, Change]) -> set[str]:
    """The new paths that are to stay."""
    new = {path: change for path, change in changes.items() if change.original is None}
    sizes = {path: file.size for path in new if (file := state_of(path)) and not _is_folder(path)}
    finished = [new[path] for path in sizes if not new[path].is_unfinished]
    caches = _cache_folders()
    cached = {c.path for c in finished if c.path.startswith(caches) and not c.is_claimed}
    inputs = {c.path for c in finished if c.path not in cached and _is_input(c, sizes[c.path])}
    if not inputs:
        return cached

    # All else that was prepared may belong to the same data set, unless it is plainly the run's.
    tops = {path: _topmost_new(path, new) for path in new}
    products = {p for p in sizes if new[p].is_during_training or new[p].is_unfinished}
    output_folders = {tops[path] for path in products} - {tops[path] for path in inputs}
    prepared = {
        c.path
        for c in finished
        if not (c.is_during_training or c.is_claimed or tops[c.path] in output_folders)
        and not (tops[c.path] == c.path and sizes[c.path] <= _MARKER_BYTES)
    }
    return cached | inputs | prepared


def _is_input(change: Change, size: int) -> bool:
    if size == 0 or (change.is_claimed and size <= _MARKER_BYTES):
        return False
    if change.is_during_training:
        return change.is_downloaded
    return change.is_downloaded or change.is_read or change.is_renamed or size >= _COSTLY_BYTES


def _is_folder(path: str) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)


def _topmost_new(path: str, new: Mapping[str, Change]) -> str:
    while (parent := os.path.dirname(path)) in new:
        path = parent
    return path


def _cache_folders() -> tuple[str, ...]:
    """Prefixes of the paths where libraries keep downloads and compiled kernels."""
    folders = [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
    folders += [os.path.expanduser(f"~/{name}") for name in (".cache", ".triton")]
    prefixes = [os.path.join(os.path.realpath(folder), "") for folder in folders]
    prefixes.append(os.path.join(os.path.realpath(tempfile.gettempdir()), "torchinductor_"))
    project = os.path.join(os.getcwd(), "")
    return tuple(prefix for prefix in prefixes if not project.startswith(prefix))
