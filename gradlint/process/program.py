"""What the words after `gradlint trace` mean: a script, a module, a notebook or a command."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder

_PYTHON = re.compile(r"python[\d.]*(\.exe)?", re.I)
_OWN_NAMES = ("python", "python3", "python{}.{}".format(*sys.version_info))


class BadProgram(ValueError):
    """There is nothing to run."""


@dataclass(frozen=True)
class Program:
    command: tuple[str, ...]
    script: str | None = None
    module: str | None = None

    @property
    def notebook(self) -> str | None:
        return self.script if self.script and self.script.lower().endswith(".ipynb") else None

    def inputs(self) -> Iterator[str]:
        """Paths that it may read. Not all of them exist."""
        for word in self.command:
            yield from (word, word.partition("=")[2], word.removeprefix("@"))
        if self.script:
            yield os.path.join(self.script, "__main__.py")
        if self.module:
            yield from _files_of(self.module)


def program_of(words: Sequence[str]) -> Program:
    if not words or tuple(words) == ("-m",):
        raise BadProgram("name a script, or a module with -m")
    first, *rest = words
    if first.startswith("-m") or _is_for_python(first):
        return _python(sys.executable, words)
    # This environment comes first, since it may not be activated, and others cannot be traced.
    search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    found = sys.executable if first in _OWN_NAMES else shutil.which(first, path=search)
    if found is None and os.path.isdir(first):
        raise BadProgram(f"{first} is a folder without a __main__.py")
    if found is None:
        raise BadProgram(f"no such script: {first}, and no command has that name")
    if _PYTHON.fullmatch(os.path.basename(first)):
        return _python(found, rest)
    return Program((found, *rest))


def _is_for_python(path: str) -> bool:
    if os.path.isdir(path):
        return any(os.path.exists(os.path.join(path, f"__main__.{e}")) for e in ("py", "pyc"))
    is_executable = os.path.isfile(path) and os.access(path, os.X_OK | os.R_OK)
    if not is_executable or path.lower().endswith((".py", ".ipynb")):
        return os.path.exists(path)
    with open(path, "rb") as file:
        start = file.readline(256)
    if start.startswith(b"#!"):
        return b"python" in start
    return not start.startswith((b"\x7fELF", b"MZ\x90", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"))


def _python(interpreter: str, arguments: Sequence[str]) -> Program:
    command, at = (interpreter, *arguments), 0
    while at < len(arguments) and arguments[at].startswith("-"):
        option = re.fullmatch(r"-[A-Za-z]*?([cmWX])(.*)", arguments[at], re.S)
        if arguments[at] == "-" or (option and option[1] == "c"):
            return Program(command)
        if option and option[1] == "m":
            return Program(command, module=option[2] or "".join(arguments[at + 1 : at + 2]))
        at += 2 if option and not option[2] else 1
    if at >= len(arguments):
        raise BadProgram("name a script, or a module with -m")
    script = arguments[at]
    if not os.path.exists(script):
        raise BadProgram(f"no such script: {script}")
    if script.lower().endswith(".ipynb"):
        command = (interpreter, *arguments[:at], "-m", "gradlint.process.kernel", *arguments[at:])
    return Program(command, script=script)


def _files_of(module: str) -> Iterator[str]:
    """The files that `python -m` runs for a module, found without importing its packages."""
    top, *inner = module.split(".")
    with contextlib.suppress(ImportError, ValueError):
        spec = PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)
        for name in (*inner, "__main__", ""):
            if spec is None:
                return
            yield spec.origin or ""
            spec = PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
