"""Keeps CUDA graphs out of replays: a graph works on the program's own buffers, not on copies."""

from __future__ import annotations

import functools
from typing import Any

import torch

from gradlint.runtime.internals.patches import Patches
from gradlint.runtime.record.recorder import Recorder
from gradlint.runtime.record.skip_reasons import CUDA_GRAPH, ReplayRefused
from gradlint.runtime.replay.sandbox import is_sandboxed


def intercept_cuda_graphs(patches: Patches, recorder: Recorder) -> None:
    """A call that launches a graph, in forward or in backward, is never run again."""
    launch = torch.cuda.CUDAGraph.replay

    @functools.wraps(launch)
    def note_and_launch(graph: Any) -> None:
        if is_sandboxed():
            raise ReplayRefused(CUDA_GRAPH)
        if (scope := recorder.thread.entered) is not None and scope.call is not None:
            scope.call.skip_reason = CUDA_GRAPH
        launch(graph)

    patches.set(torch.cuda.CUDAGraph, "replay", note_and_launch)
