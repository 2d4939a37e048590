"""Where the recorder lies among the program's own torch function modes."""

from __future__ import annotations

from typing import Any

from gradlint.runtime import internals
from gradlint.runtime.record.recorder import Recorder


def sink_recorder() -> None:
    """For a trace during which the program may leave a mode that it entered before the trace.

    Leaving pops whichever mode is on top. Only the default device's insists on the bottom.
    """

    def height(mode: Any) -> int:
        return 0 if internals.must_lie_lowest(mode) else 2 - isinstance(mode, Recorder)

    internals.swap_modes(lambda stack: sorted(stack, key=height))
