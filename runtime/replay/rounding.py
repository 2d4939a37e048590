"""How much rounding a call's results may carry."""

from __future__ import annotations

import torch

from gradlint.runtime.numerics import tolerances
from gradlint.runtime.record.call import Call


def rounding_dtype(call: Call) -> torch.dtype:
    # On a GPU, float32 products may run in TF32, which has the mantissa of float16.
    dtype = call.coarsest_dtype
    is_tf32 = dtype is torch.float32 and any(output.like.is_cuda for output in call.outputs)
    return torch.float16 if is_tf32 else dtype


def rounding_tolerance(call: Call) -> float:
    """How far two correct ways to compute the call's results may drift apart."""
    dtype = rounding_dtype(call)
    return max(tolerances.LEAST_ROUNDING, tolerances.ROUNDING_ULPS * torch.finfo(dtype).eps)
