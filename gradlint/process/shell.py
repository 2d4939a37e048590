"""Keeps the tracer on a `PYTHONPATH` that a command line sets, through `env` or `sh -c`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping

from gradlint.core.marks import FOLDER_VARIABLE, STARTUP, search_path

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_SETTING = "PYTHONPATH="
_TOKEN = re.compile(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|[^\s;&|()'"\\])+|[;&|()\n]""", re.S)
_BEFORE_SETTING = re.compile(r"(?:export|env|exec|then|else|do|\{)$|\w+=")


def traced_arguments(arguments: list[str], folder: str) -> list[str]:
    name, *rest = arguments
    if os.path.basename(name) == "env":
        return [name, *_traced_env(rest, folder)]
    if os.path.basename(name) in _SHELLS and len(rest) > 1 and re.fullmatch(r"-\w*c", rest[0]):
        return [name, rest[0], traced_command(rest[1]), *rest[2:]]
    return arguments


def _traced_env(arguments: list[str], folder: str) -> list[str]:
    if not arguments:
        return arguments
    first, *rest = arguments
    if first in ("-i", "-", "--ignore-environment") and rest and not rest[0].startswith("-"):
        ours = [f"{FOLDER_VARIABLE}={folder}", _SETTING + STARTUP]
        return [first, *ours, *_traced_env(rest, folder)]
    if first.startswith(_SETTING):
        first = _SETTING + search_path(first.removeprefix(_SETTING))
    return [first, *_traced_env(rest, folder)] if re.match(r"\w+=", first) else arguments


def traced_command(command: str) -> str:
    """Only assignments at the start of a command change: elsewhere the same text is data."""
    if "<<" in command:  # A here-document's lines look like commands.
        return command
    may_assign = True

    def traced(token: re.Match[str]) -> str:
        nonlocal may_assign
        word, is_assignment = token[0], may_assign
        may_assign = word in ";&|(\n" or (may_assign and bool(_BEFORE_SETTING.match(word)))
        if not (is_assignment and word.startswith(_SETTING)) or STARTUP in word:
            return word
        own = word.removeprefix(_SETTING)
        # An empty entry would put the working directory on the path.
        return _SETTING + shlex.quote(STARTUP) + (f":{own}" if own.strip("'\"") else "")

    return _TOKEN.sub(traced, command)


def exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}; " for name, value in variables.items())
