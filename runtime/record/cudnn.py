"""cuDNN keeps a dropout state of its own for recurrent layers, which no replay can restore."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.runtime.record.callee import Callee, Kind

_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_has_state = False
"""Like the state itself, this lasts as long as the process."""


def note_dropout(callee: Callee, args: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
    """Whether this call draws from that state."""
    global _has_state
    if callee.kind is not Kind.BUILTIN or callee.short_name not in _RECURRENT:
        return False
    # In both signatures, the dropout rate is the only float, and `train` follows it.
    draws = any(isinstance(a, float) and a and args[n + 1] for n, a in enumerate(args[:-1]))
    draws = draws and torch.backends.cudnn.is_acceptable(tensors[0])
    _has_state |= draws
    return draws


def has_dropout_state() -> bool:
    return _has_state
