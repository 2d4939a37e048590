"""Snapshots of the tensors that `torch.distributed` wraps: this rank's piece, and where it lies."""

from __future__ import annotations

from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.record.memory import Memory, Snapshot


class Piece(Snapshot):
    """This rank's part of a DTensor."""

    def __init__(self, local: Snapshot, sharding: internals.Sharding) -> None:
        super().__init__(local.like, None)
        self.local, self.sharding = local, sharding

    def value(self) -> Tensor:
        return self.local.value()

    def value_anywhere(self) -> Tensor:
        return self.local.value_anywhere()


def snapshot_inside(memory: Memory, tensor: Tensor) -> Snapshot | None:
    """None unless it is a DTensor or a collective's result, around plain numbers."""
    local = internals.local_part(tensor)
    if local is tensor or not internals.is_ordinary(local):
        return None
    if not internals.is_dtensor(tensor):
        return memory.snapshot(local)
    if (sharding := internals.sharding_of(tensor)) is None:
        return None
    return Piece(memory.snapshot(internals.without_masked_rows(tensor, local)), sharding)
