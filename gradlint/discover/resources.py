"""How many workers the machine has room for, and how much memory each may take."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import psutil

GIB = 2**30
MOST_ON_A_GPU = 4
"""Each worker's context takes some hundred MB of the GPU's memory."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, _available() // (2 * GIB)))


def default_memory(jobs: int) -> int:
    """Together, half of what is free."""
    return _available() // (2 * jobs)


def _available() -> int:
    sizes = [int(psutil.virtual_memory().available)]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
