"""The examples that the configuration declares: functions that return arguments."""

from __future__ import annotations

import functools
import importlib
import os
import runpy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from gradlint.config import ConfigError
from gradlint.runtime.sites import summarise

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def calls_of(reference: str, root: str) -> list[Arguments]:
    """`reference` is `module:function` or `file.py:function`; modules are also sought in `root`."""
    source, _, name = reference.rpartition(":")
    is_file = source.endswith(".py")
    sys.path += [root, *[os.path.dirname(source)] * is_file]
    try:
        names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
        first, *rest = name.split(".")
        if first not in names:
            raise AttributeError(f"there is no `{first}` in it")
        made = functools.reduce(getattr, rest, names[first])()
        calls = list(made) if isinstance(made, (list, Iterator)) else [made]
    except Exception as error:
        raise ConfigError(f"the example `{reference}` raised {summarise(error)}") from error
    if not calls or any(each is None or isinstance(each, Mapping) for each in calls):
        raise ConfigError(f"the example `{reference}` must return a tuple of arguments, or several")
    # A list of calls has tuples in it; any other list is the arguments of one call.
    is_one_call = isinstance(made, list) and not all(isinstance(each, tuple) for each in made)
    return [_arguments(each) for each in ([tuple(made)] if is_one_call else calls)]


def _arguments(call: object) -> Arguments:
    match call:
        case (tuple() | list() as args, dict() as kwargs):
            return tuple(args), kwargs
        case tuple():
            return call, {}
    return (call,), {}
