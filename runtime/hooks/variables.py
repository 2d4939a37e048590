"""The old `Variable(tensor)` starts a new leaf, and no torch function mode is shown it."""

from __future__ import annotations

from typing import Any

import torch

from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.record.recorder import Recorder


def intercept_variables(patches: Patches, recorder: Recorder) -> None:
    def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
        variable = type.__call__(cls, *args, **kwargs)
        if recorder.is_listening():
            with recorder.bookkeeping():
                recorder.detach_tracker.note_variable(variable, (args, kwargs))
        return variable

    patches.set(type(torch.autograd.Variable), "__call__", construct)
