"""Keeps a process's children in the traced run, whatever environment it gives them.

The patches are at the bottom, where `subprocess`, `multiprocessing`, `asyncio`, `os.exec*` and
`os.spawn*` all arrive. The program's own `os.environ` and `env=` are never changed.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping

from gradlint.core import marks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def follow_children(folder: str) -> None:
    if sys.platform == "win32":
        import _winapi

        _patch(_winapi, "CreateProcess", _create_process, folder)
    else:
        import _posixsubprocess

        _patch(_posixsubprocess, "fork_exec", _fork_exec, folder)
        # It binds the function when it is imported, which a `.pth` file may have done.
        _patch(sys.modules.get("subprocess"), "_fork_exec", _fork_exec, folder)
        _patch(os, "posix_spawn", _posix_spawn, folder)
        _patch(os, "posix_spawnp", _posix_spawn, folder)
        _patch(os, "system", _system, folder)
        os.register_at_fork(after_in_child=lambda: marks.arm(folder))
    _patch(os, "execv", _execv, folder)
    _patch(os, "execve", _execve, folder)


def _patch(owner: object, name: str, wrapper: Callable[..., Any], folder: str) -> None:
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(original, folder, *args, **kwargs)
        except OSError as error:
            error.__traceback__ = None  # The program's traceback ends at its own call.
            raise

    # So that pickle finds it, as for `pool.map(os.system, commands)`.
    patched.__module__ = getattr(owner, "__name__", "")
    setattr(owner, name, patched)


def _environment(given: Mapping[Any, Any] | None, folder: str) -> dict[str, str] | None:
    """None if the child can simply inherit ours."""
    source = os.environ if given is None else given
    own = {os.fsdecode(name): os.fsdecode(value) for name, value in source.items()}
    traced = marks.traced_environment(own, folder)
    return None if given is None and traced == own else traced


def _arguments(given: Any, folder: str) -> Any:
    if not isinstance(given, (list, tuple)) or not given:
        return given
    from gradlint.process.shell import traced_arguments

    return traced_arguments([os.fsdecode(each) for each in given], folder)


def _fork_exec(original: Any, folder: str, argv: Any, *args: Any) -> Any:
    *before, entries = args[:5]
    given = None if entries is None else dict(entry.split(b"=", 1) for entry in entries)
    if (traced := _environment(given, folder)) is not None:
        entries = [os.fsencode(f"{name}={value}") for name, value in traced.items()]
    return original(_arguments(argv, folder), *before, entries, *args[5:])


def _create_process(original: Any, folder: str, *args: Any) -> Any:
    return original(*args[:6], _environment(args[6], folder), *args[7:])


def _posix_spawn(original: Any, folder: str, path: Any, argv: Any, env: Any, **options: Any) -> Any:
    return original(path, _arguments(argv, folder), _environment(env, folder), **options)


def _execve(original: Any, folder: str, path: Any, argv: Any, env: Any) -> Any:
    with marks.replacing(folder):
        return original(path, _arguments(argv, folder), _environment(env, folder))


def _execv(original: Any, folder: str, path: Any, argv: Any) -> Any:
    if (traced := _environment(None, folder)) is not None:
        return os.execve(path, argv, traced)
    with marks.replacing(folder):
        return original(path, _arguments(argv, folder))


def _system(original: Any, folder: str, command: Any) -> Any:
    from gradlint.process.shell import exports, traced_command

    traced = _environment(None, folder) or {}
    changed = {name: value for name, value in traced.items() if os.environ.get(name) != value}
    return original(exports(changed) + traced_command(os.fsdecode(command)))
