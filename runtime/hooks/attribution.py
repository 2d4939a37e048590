"""Keeps the tracer's frames from taking the blame for the program's warnings and errors."""

from __future__ import annotations

import re
import sys
import traceback
import warnings
from types import FrameType, TracebackType
from typing import Any

from gradlint.runtime import internals
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.sites import hide_own_frames, is_own

# Otherwise a warning that was shown for one line of the program would count as shown for all.
_ALWAYS: Any = ("always", None, Warning, re.compile(r"gradlint\.runtime\."), 0)


def redirect_blame(patches: Patches) -> None:
    show, report = vars(warnings)["_showwarnmsg"], sys.excepthook

    def show_at_caller(warning: warnings.WarningMessage) -> None:
        if (frame := _caller_behind(warning)) is None:
            show(warning)
            return
        warnings.warn_explicit(
            warning.message,
            warning.category,
            frame.f_code.co_filename,
            frame.f_lineno,
            frame.f_globals.get("__name__", "<string>"),
            frame.f_globals.setdefault("__warningregistry__", {}),
        )

    def report_plainly(
        kind: type[BaseException], error: BaseException, _: TracebackType | None
    ) -> None:
        hide_own_frames(error)
        report(kind, error, error.__traceback__)

    filters: Any = warnings.filters
    filters.insert(0, _ALWAYS)
    patches.callback(lambda: _ALWAYS in filters and filters.remove(_ALWAYS))
    patches.set(warnings, "_showwarnmsg", show_at_caller)
    sys.excepthook = report_plainly

    @patches.callback
    def restore_unless_replaced() -> None:
        if sys.excepthook is report_plainly:
            sys.excepthook = report


def _caller_behind(warning: warnings.WarningMessage) -> FrameType | None:
    """The frame that would have been blamed, if one of the tracer's was."""
    is_past = skips_one = False
    for frame, line in traceback.walk_stack(sys._getframe(2)):
        if (frame.f_code.co_filename, line) == (warning.filename, warning.lineno) and not is_past:
            if not is_own(frame):
                return None
            is_past = True
        if is_past and not (is_own(frame) or skips_one):
            return frame
        skips_one = internals.is_mode_entry(frame)
    return None
