"""Reads and writes this rank's part of a weight, be it a plain tensor, a DTensor or FSDP's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradlint.runtime import internals
from gradlint.runtime.internals.flat_parameters import FlatSlot, flat_parameter_of, slots_of

_SLOT = "gradlint_slot"
"""The attribute of a piece that says which parameter it is a part of."""


class FlatPieces:
    """Cuts the flat parameters of the first FSDP into views, one for each original parameter."""

    def __init__(self) -> None:
        self._pieces: dict[int, list[Tensor]] = {}
        """By the id of what an optimiser may hold: a flat parameter, or an original one."""

    def find(self, modules: Iterable[Module]) -> None:
        for flat in map(flat_parameter_of, modules):
            if flat is None or id(flat) in self._pieces:
                continue
            self._pieces[id(flat)] = []
            for slot in slots_of(flat):
                piece = flat.data[slot.in_shard]
                setattr(piece, _SLOT, slot)
                self._pieces.setdefault(
                    id(flat if slot.original is None else slot.original), []
                ).append(piece)

    def pieces_of(self, held: Tensor) -> list[Tensor]:
        """Each has a view of its gradient. Any other tensor is its own one piece."""
        pieces = self._pieces.get(id(held), [])
        for piece in pieces:
            slot: FlatSlot = getattr(piece, _SLOT)
            gradient = held.grad
            if gradient is not None and slot.original is None:
                gradient = gradient[slot.in_shard]
            piece.grad = None if gradient is None else gradient.view(piece.shape)
        return pieces or [held]


def slot_of(weight: Tensor) -> FlatSlot | None:
    return getattr(weight, _SLOT, None)


def is_shard(weight: Tensor) -> bool:
    return internals.is_dtensor(weight) or slot_of(weight) is not None


def whole_shape(weight: Tensor) -> tuple[int, ...]:
    return slot.shape if (slot := slot_of(weight)) else tuple(weight.shape)


def elements_of(weight: Any) -> Tensor | None:
    """The flat indices of this rank's part of a weight; None if it is not sharded."""
    if slot := slot_of(weight):
        return torch.arange(weight.numel()) + slot.first_element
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
