"""Where in the program a call was made: the user's line, and the module it ran in."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import os
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

import torch

import gradlint
from gradlint.core.extent import Place
from gradlint.runtime import internals


class Origin(enum.Enum):
    USER = enum.auto()
    PACKAGE = enum.auto()
    CHECKPOINT = enum.auto()
    PLUMBING = enum.auto()
    """torch, gradlint and the standard library."""


def _folder(path: str) -> str:
    return os.path.join(os.path.realpath(path), "")


_TORCH = _folder(os.path.dirname(torch.__file__))
_OWN = (_folder(os.path.dirname(gradlint.__file__)), _folder(os.path.dirname(__file__)))
_PYTHON = (_folder(sysconfig.get_path("stdlib")), _folder(sysconfig.get_path("scripts")))
IS_OWN_ERROR = "raised_by_gradlint"
"""The attribute that marks an error of the tracer's, whose frames are of interest."""
_MODULE_CALL = internals.module_call_code()


@functools.cache
def origin_of(filename: str) -> Origin:
    if filename.startswith(("<frozen", "<eval_with_key")):
        return Origin.PLUMBING
    path = os.path.realpath(filename)
    if path == os.path.join(_TORCH, "utils", "checkpoint.py"):
        return Origin.CHECKPOINT
    if path.startswith((_TORCH, *_OWN)):
        return Origin.PLUMBING
    if {"site-packages", "dist-packages"} & set(path.split(os.sep)):
        return Origin.PACKAGE
    return Origin.PLUMBING if path.startswith(_PYTHON) else Origin.USER


@dataclass(frozen=True, eq=False)
class Line:
    """One instruction of the program. Interned, so identity is equality."""

    code: CodeType
    offset: int
    number: int

    @property
    def path(self) -> str:
        return self.code.co_filename


_lines: dict[tuple[int, int], Line] = {}


def line_at(code: CodeType, offset: int, number: int | None) -> Line:
    key = (id(code), offset)
    if key not in _lines:
        _lines[key] = Line(code, offset, number or code.co_firstlineno)
    return _lines[key]


@functools.cache
def line_of_source(path: str, number: int) -> Line:
    """For a line that is known only from a compiler's notes."""
    return Line(compile("", path, "exec"), -1, number)


class Site(NamedTuple):
    line: Line | None
    """The innermost line of the user's own code or, failing that, of an installed package."""
    inner: Line | None
    """The innermost line outside torch, which may be in an installed package."""
    checkpoint: Line | None
    """The line that called `torch.utils.checkpoint` around this one."""
    module: str
    """The path of the innermost running module, such as `blocks.3.attn`."""

    def place_of(self, op: str) -> Place:
        line = self.inner
        return (self.module, op, line.path if line else "", line.number if line else 0)


NOWHERE = Site(None, None, None, "")


class _Recomputing(threading.local):
    module: str | None = None
    """The module that called the reentrant checkpoint, whose frames are gone by backward."""


class SiteFinder:
    """Reads sites off the stack: module hooks would change what torch and dynamo do."""

    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[torch.nn.Module, dict[int, str]]
        self._paths = weakref.WeakKeyDictionary()
        self.recomputing = _Recomputing()
        self._pretended: dict[int, Site] = {}

    @contextlib.contextmanager
    def pretending(self, site: Site) -> Iterator[None]:
        """For this thread's calls that gradlint makes on the program's behalf."""
        thread = threading.get_ident()
        earlier, self._pretended[thread] = self._pretended.get(thread), site
        try:
            yield
        finally:
            del self._pretended[thread]
            self._pretended |= {thread: earlier} if earlier else {}

    @property
    def models(self) -> list[torch.nn.Module]:
        """The outermost modules that have run."""
        return list(self._paths)

    @staticmethod
    def is_outside_constructors() -> bool:
        frames = traceback.walk_stack(sys._getframe(1))
        return all(frame.f_code.co_name != "__init__" for frame, _ in frames)

    def switching_line(self) -> Line | None:
        """The `with` or the decorator that is switching a mode, such as `no_grad`."""
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if self._pretended or origin_of(frame.f_code.co_filename) is not Origin.PLUMBING:
                break
            if frame.f_code.co_name == "decorate_context":
                code = getattr(inspect.unwrap(frame.f_locals["func"]), "__code__", None)
                if code is not None and origin_of(code.co_filename) is Origin.USER:
                    return line_at(code, -1, code.co_firstlineno)
        return self.current().line

    def current(self) -> Site:
        if self._pretended and (site := self._pretended.get(threading.get_ident())):
            return site
        user = inner = checkpoint = None
        innermost_call = outermost_call = None
        in_checkpoint = False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            origin = origin_of(code.co_filename)
            if code is _MODULE_CALL:
                innermost_call, outermost_call = innermost_call or frame, frame
            elif origin is Origin.CHECKPOINT:
                in_checkpoint = checkpoint is None
            elif origin is not Origin.PLUMBING:
                if inner is None:
                    inner = line_of(frame)
                if origin is Origin.USER:
                    user = user or line_of(frame)
                    if in_checkpoint:
                        checkpoint, in_checkpoint = line_of(frame), False
            frame = frame.f_back
        module = self.recomputing.module or ""
        if innermost_call and outermost_call:
            model, running = outermost_call.f_locals["self"], innermost_call.f_locals["self"]
            module = self._path_beside(module, running) or self._path(model, running)
        return Site(user or inner, inner, checkpoint, module)

    def _path_beside(self, known: str, module: torch.nn.Module) -> str | None:
        """In the model that the known path belongs to."""
        key = id(internals.uncompiled(module))
        for model, paths in self._paths.items() if known else ():
            if type(model).__name__ == known.partition(".")[0] and key in paths:
                return paths[key]
        return None

    def _path(self, model: torch.nn.Module, module: torch.nn.Module) -> str:
        model, module = internals.uncompiled(model), internals.uncompiled(module)
        if model not in self._paths:
            prefix = type(model).__name__
            self._paths[model] = {id(m): path for path, m in model.named_modules(prefix=prefix)}
        return self._paths[model].get(id(module)) or type(module).__name__


def line_of(frame: FrameType) -> Line:
    known = _lines.get((id(frame.f_code), frame.f_lasti))
    return known or line_at(frame.f_code, frame.f_lasti, frame.f_lineno)


def lines_of(error: BaseException) -> list[Line]:
    """The lines outside torch that the error passed through, outermost first."""
    lines = []
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        if origin_of(code.co_filename) in (Origin.USER, Origin.PACKAGE):
            lines.append(line_at(code, entry.tb_lasti, entry.tb_lineno))
        entry = entry.tb_next
    return lines


def summarise(error: BaseException) -> str:
    """The error's type and first sentence."""
    text = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return f"{type(error).__name__}: {text[:240]}" if text else type(error).__name__


def is_own(frame: FrameType) -> bool:
    """Whether the frame is there only because of the tracer."""
    code = frame.f_code
    return internals.is_mode_entry(frame) or (
        origin_of(code.co_filename) is Origin.PLUMBING
        and os.path.realpath(code.co_filename).startswith(_OWN)
    )


def hide_own_frames(error: BaseException) -> None:
    """Leave the traceback as it would be without the tracer. A bare `raise` then adds nothing."""
    if getattr(error, IS_OWN_ERROR, False):
        return
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        # A function that hands itself to a mode is on the stack twice.
        if internals.is_mode_entry(entry.tb_frame) and kept:
            kept.pop()
        elif not is_own(entry.tb_frame):
            kept.append(entry)
        entry = entry.tb_next
    error.__traceback__ = None
    for entry in reversed(kept):
        entry.tb_next, error.__traceback__ = error.__traceback__, entry
