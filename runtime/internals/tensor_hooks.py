"""The private table of a tensor's gradient hooks."""

from __future__ import annotations

from torch import Tensor


def count_hooks(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ())
