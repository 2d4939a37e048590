"""Keeps the real calls that a test suite or a script makes of custom Functions, for later runs.

`python -m gradlint.runtime.examine.harvest FOLDER PATH` runs PATH, and stores them in FOLDER.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.internals.trees import replace_leaves, tensors_in
from gradlint.runtime.record import ownership
from gradlint.runtime.record.call import kind_of
from gradlint.runtime.record.callee import function_callee
from gradlint.runtime.reporting.reproducers import is_plain
from gradlint.runtime.search.invent.call_spec import Invocation
from gradlint.runtime.source.declarations import qualified_names
from gradlint.runtime.verify.cap import CallCap
from gradlint.undo.recorder import unrecorded

FORMAT_VERSION = 1
_CALLS_KEPT = 8
_MOST_ELEMENTS = 1 << 20
_MOST_CALLS_OF_A_SCRIPT = 1000
"""A script may train for days, and has long made each kind of call by then."""


def stored_calls(folder: str, name: str, function: Any) -> Iterator[Invocation]:
    for path in sorted(Path(folder, name).glob("*.pt")):
        stored = torch.load(path, weights_only=True)
        yield _invocation(function, stored["args"], stored["unbounded"])


def _invocation(function: Any, args: tuple[Any, ...], unbounded: list[bool]) -> Invocation:
    def call(*given: Any) -> Any:
        flags = iter(unbounded)
        # A division hides from the search that a tensor whose caller bounds it is now a leaf.
        return function.apply(
            *replace_leaves(
                given, Tensor, lambda x: x if next(flags) or not x.requires_grad else x / 1
            )
        )

    return Invocation(call, args, {})


def _keep_calls(folder: Path, most_calls: float) -> None:
    original, cap, counter = (
        vars(torch.autograd.Function)["apply"],
        CallCap(_CALLS_KEPT),
        itertools.count(),
    )

    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        run = original.__get__(None, function)
        callee, tensors = function_callee(function, run), tensors_in(args)
        if next(counter) > most_calls:
            os._exit(0)
        if kwargs or callee.is_from_torch or not _can_be_kept(args, tensors):
            return run(*args, **kwargs)
        name, kind = qualified_names(callee)[0], kind_of(args, {})
        if cap.has_taken(name, kind) or not cap.has_room(name, kind):
            return run(*args)
        stored = {
            "version": FORMAT_VERSION,
            "args": replace_leaves(args, Tensor, _copy_of),
            "unbounded": ownership.unbounded_among(tensors),
        }
        result = run(*args)  # A call that forward refuses is not kept.
        cap.take(name, kind)
        digest = hashlib.sha256(repr(kind).encode()).hexdigest()[:16]
        with unrecorded():
            (folder / name).mkdir(parents=True, exist_ok=True)
            torch.save(stored, folder / name / f"{digest}.pt")
        return result

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment,method-assign]


def _can_be_kept(args: tuple[Any, ...], tensors: list[Tensor]) -> bool:
    if internals.transforms_active() or internals.is_being_traced() or not torch.is_grad_enabled():
        return False
    is_small = sum(each.numel() for each in tensors) <= _MOST_ELEMENTS
    is_ordinary = is_plain(args) and all(map(internals.is_ordinary, tensors))
    return is_small and is_ordinary and any(each.requires_grad for each in tensors)


def _copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().as_subclass(Tensor).clone().requires_grad_(tensor.requires_grad)


def main(folder: str, path: str) -> None:
    name = os.path.basename(path)
    if os.path.isdir(path) or name.startswith("test_") or name.endswith("_test.py"):
        import pytest

        _keep_calls(Path(folder), float("inf"))
        sys.exit(pytest.main([path, "-q", "-p", "no:cacheprovider"]))
    _keep_calls(Path(folder), _MOST_CALLS_OF_A_SCRIPT)
    sys.argv, sys.path[:0] = [path], [os.path.dirname(os.path.abspath(path))]
    with contextlib.suppress(SystemExit):
        runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
