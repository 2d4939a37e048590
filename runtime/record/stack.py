"""Facts about the program's call stack, beyond the one line that a `Site` gives."""

from __future__ import annotations

import sys
import traceback

from torch.distributions import Distribution

from gradlint.runtime.sites import Line, Origin, line_of, origin_of


def user_lines() -> tuple[Line, ...]:
    """The running lines of the user's own code, innermost first, as far as the script's top."""
    lines = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if origin_of(frame.f_code.co_filename) is Origin.USER:
            lines.append(line_of(frame))
            if frame.f_code.co_name == "<module>":
                break
    return tuple(lines)


def sampling_distribution() -> Distribution | None:
    """The outermost distribution whose `sample` is running, above any line of the user's."""
    found = None
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "sample":
            owner = frame.f_locals.get("self")
            found = owner if isinstance(owner, Distribution) else found
        elif origin_of(frame.f_code.co_filename) is Origin.USER:
            break
    return found
