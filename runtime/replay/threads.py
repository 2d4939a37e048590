"""Whether another thread of the program could see a change to something process-wide."""

from __future__ import annotations

import gc
import sys
import threading
import traceback
from types import FrameType

from gradlint.runtime.sites import Origin, origin_of


def others_may_use(module: str | None = None) -> bool:
    """True if another thread is in the user's code, or in a package's that imports `module`.

    Progress bars, queue feeders and idle pool workers are in neither.
    """
    watched = sys.modules.get(module or "")
    for top in _frames_of_others():
        for frame, _ in traceback.walk_stack(top):
            origin = origin_of(frame.f_code.co_filename)
            if origin is Origin.USER:
                return True
            is_candidate = origin is Origin.PACKAGE and watched is not None
            if is_candidate and any(each is watched for each in list(frame.f_globals.values())):
                return True
    return False


def _frames_of_others() -> list[FrameType]:
    # Python 3.11 can deadlock if it collects garbage while it lists the frames (CPython gh-106883).
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
    # Its own frame would make a cycle, which keeps the tensors of every caller.
    del frames[threading.get_ident()]
    return list(frames.values())
