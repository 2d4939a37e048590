"""Reads and writes this rank's part of a weight, be it a plain tensor or a DTensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradlint.runtime import internals


def elements_of(weight: Any) -> Tensor | None:
    """The flat indices of this rank's part of a DTensor; None for any other tensor."""
    if not internals.is_dtensor(weight):
        return None
    from torch.distributed.tensor import distribute_tensor

    indices = torch.arange(weight.numel()).view(weight.shape)
    # Without a source rank, each rank cuts its own part out, and nothing is sent.
    spread = distribute_tensor(indices, weight.device_mesh, weight.placements, src_data_rank=None)
    return spread.to_local().flatten().cpu()


def local_gradient(weight: Any, gradient: Any) -> Tensor:
    """The elements that belong to this rank's part of the weight."""
    if internals.is_dtensor(gradient) and gradient.placements != weight.placements:
        gradient = gradient.redistribute(placements=weight.placements)
    local = internals.local_part(gradient).detach()
    return local.to_dense() if local.is_sparse else local


def overwrite_gradient(weight: Any, gradient: Any, values: Tensor) -> None:
    """In place where possible, since DDP and fused optimisers keep views of a gradient."""
    if internals.is_dtensor(gradient) and gradient.placements != weight.placements:
        gradient = weight.grad = gradient.redistribute(placements=weight.placements)
    local = internals.local_part(gradient).data
    values = values.to(local).view(local.shape)
    if local.is_sparse:
        weight.grad = values.sparse_mask(local.coalesce())
    elif 0 in local.stride():
        gradient.data = values  # An expanded tensor has no room for them.
    else:
        local.copy_(values)
