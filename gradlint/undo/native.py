"""Announces the writes of libraries that open files in native code, where Python sees nothing."""

from __future__ import annotations

import functools
import os

from gradlint.core.import_hooks import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

    # Takes the path and the flags, as `os.open` does.
    Announce = Callable[[Any, int], None]

_REPLACE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC

_WRITERS = {
    # By module: the function, and the position and keyword of its path.
    "torch": [
        ("_C.PyTorchFileWriter.__init__", 1, "file_name"),
        ("_C.ScriptModule.save", 1, "filename"),
        ("_C.ScriptModule._save_for_mobile", 1, "filename"),
        ("_C.ScriptFunction.save", 1, "filename"),
    ],
    "safetensors": [("serialize_file", 1, "filename")],
    "pyarrow.parquet": [("ParquetWriter.__init__", 1, "where")],
    "pyarrow.feather": [("write_feather", 1, "dest")],
    "cv2": [("imwrite", 0, "filename")],
    "h5py": [("File.__init__", 1, "name")],
}
_HDF5_MODES = {"r": os.O_RDONLY, "r+": os.O_RDWR, "a": os.O_RDWR, "w": _REPLACE}


def announce_writes(announce: Announce) -> None:
    for name in _WRITERS:
        when_imported(name, functools.partial(_patch_module, name, announce))


def _patch_module(name: str, announce: Announce, module: ModuleType) -> None:
    flags_of = _hdf5_flags if name == "h5py" else lambda *args, **kwargs: _REPLACE
    for dotted, position, keyword in _WRITERS[name]:
        *parents, attribute = dotted.split(".")
        owner: object = module
        for parent in parents:
            owner = getattr(owner, parent, None)
        if owner is not None and hasattr(owner, attribute):
            original = getattr(owner, attribute)
            setattr(owner, attribute, _announcing(original, position, keyword, flags_of, announce))


def _announcing(
    original: Any, position: int, keyword: str, flags_of: Callable[..., int], announce: Announce
) -> Callable[..., Any]:
    @functools.wraps(original)
    def writer(*args: Any, **kwargs: Any) -> Any:
        path = args[position] if position < len(args) else kwargs.get(keyword)
        if isinstance(path, (str, os.PathLike)):
            announce(path, flags_of(*args, **kwargs))
        return original(*args, **kwargs)

    return writer


def _hdf5_flags(
    file: object, name: object, mode: str = "r", *args: object, **kwargs: object
) -> int:
    return _HDF5_MODES.get(mode, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
