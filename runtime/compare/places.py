"""Reads off the stack where the program is: the user's line, and the module that is running."""

from __future__ import annotations

import functools
import sys
import weakref
from dataclasses import replace
from types import FrameType

from torch.nn import Module

from gradlint.core.findings import Location
from gradlint.runtime import internals
from gradlint.runtime.compare.recording import Place
from gradlint.runtime.sites import Line, Origin, line_of, origin_of
from gradlint.runtime.source.definitions import location_of

_MODULE_CALL = internals.module_call_code()


@functools.cache
def _location(line: Line | None) -> Location | None:
    """With its text, which outlives the checkout of another revision."""
    return with_text(location_of(line))


def with_text(location: Location | None) -> Location | None:
    return location and replace(location, text=location.source_line())


class Places:
    def __init__(self) -> None:
        # By id, since a module may define `__eq__` without `__hash__`.
        self._modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._origins: dict[int, tuple[int, Location | None]] = {}
        self._built = 0

    def note_module(self, module: Module) -> None:
        self._built += 1
        self._modules[id(module)] = module
        self._origins[id(module)] = (self._built, self._line_outside_constructors_of(module))

    @property
    def modules(self) -> list[Module]:
        """The modules that are alive, in the order in which they were built."""
        return sorted(self._modules.values(), key=lambda module: self._origins[id(module)][0])

    @staticmethod
    def _line_outside_constructors_of(module: Module) -> Location | None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if origin_of(frame.f_code.co_filename) is Origin.USER and not (
                frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module
            ):
                return _location(line_of(frame))
            frame = frame.f_back
        return None

    def line(self) -> Location | None:
        return self.current().line

    def current(self) -> Place:
        user = inner = checkpoint = module = None
        in_checkpoint = False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            origin = origin_of(frame.f_code.co_filename)
            if frame.f_code is _MODULE_CALL and module is None:
                module = id(frame.f_locals["self"])
            elif origin is Origin.CHECKPOINT:
                in_checkpoint = checkpoint is None
            elif origin is not Origin.PLUMBING:
                inner = inner or line_of(frame)
                if origin is Origin.USER:
                    user = user or line_of(frame)
                    if in_checkpoint:
                        checkpoint, in_checkpoint = line_of(frame), False
            frame = frame.f_back
        serial, built = self._origins.get(module or 0, (None, None))
        return Place(
            _location(user or inner), _location(inner), _location(checkpoint), serial, built
        )
