"""Until a custom call is recorded, a narrow trace keeps its mode off. An op must turn it on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from gradlint.runtime import internals
from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.record.callee import TORCH_NAMESPACES
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.sites import hide_own_frames

_OWN = frozenset({*TORCH_NAMESPACES, "profiler"})


def wake_for_operators(patches: Patches, recorder: Recorder) -> None:
    def waking(original: Callable[..., Any]) -> Callable[..., Any]:
        @internals.never_compiled
        @functools.wraps(original)
        def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_asleep = not (torch.compiler.is_compiling() or recorder.thread.is_awake)
            if is_asleep and internals.namespace_of(operator) not in _OWN:
                recorder.wake()
            try:
                return original(operator, *args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        return call

    for owner in internals.operator_classes():
        patches.set(owner, "__call__", waking(owner.__call__))
