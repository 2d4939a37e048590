"""The kinds of dtype that checks tell apart."""

from __future__ import annotations

import torch
from torch import Tensor


def is_inexact(tensor: Tensor) -> bool:
    """Floating point or complex, so that it can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def is_narrow(dtype: torch.dtype) -> bool:
    """Half precision, or less."""
    return torch.finfo(dtype).bits < 32
