"""The private switch that hides tensor operations from `__torch_dispatch__`."""

from __future__ import annotations

import contextlib

import torch


def outside_dispatch_modes() -> contextlib.AbstractContextManager[None]:
    """Selective checkpointing and FLOP counters would otherwise count gradlint's own ops."""
    guard: contextlib.AbstractContextManager[None] = torch._C._DisableTorchDispatch()
    return guard
