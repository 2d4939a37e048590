"""Copy-on-write snapshots: a tensor's values are copied only when something may change them."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.record.memory_budget import MemoryBudget
from gradlint.runtime.record.obstacles import TOO_LITTLE_MEMORY
from gradlint.runtime.sites import Site

if TYPE_CHECKING:
    from gradlint.runtime.record.callee import Callee

_WRITES_REMEMBERED = 16


class ValuesLost(Exception):
    """The values that a call ran on are gone; the message says why."""


@dataclass(frozen=True)
class StorageWrite:
    site: Site
    operation: str
    certain: bool
    """False when the memory was only handed to code that the tracer cannot see into."""
    inside: Callee | None = None
    """The custom Function that was running."""


class _History:
    """The recent writes to one storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.writes: collections.deque[StorageWrite] = collections.deque(maxlen=_WRITES_REMEMBERED)
        self.count = 0
        self.read_at = 0
        """The count of writes when a recorded call last took it as an input."""
        self.current: Callable[[], _Contents | None] = lambda: None


class _Contents:
    """What a storage held between two writes."""

    def __init__(self, history: _History) -> None:
        self.history = history
        self.since = history.count
        self.storage: torch.UntypedStorage | None = history.storage


class Snapshot:
    """A tensor as it was at one moment, with its strides."""

    __slots__ = ("_alias", "_contents")

    def __init__(self, alias: Tensor, contents: _Contents | None) -> None:
        self._alias = alias
        self._contents = contents

    @property
    def like(self) -> Tensor:
        """A tensor with the same shape, strides, dtype and device. Its values may have changed."""
        return self._alias

    def value(self) -> Tensor:
        alias, contents = self._alias, self._contents
        if contents is None:
            return alias
        if contents.storage is None:
            raise ValuesLost(TOO_LITTLE_MEMORY)
        if alias.numel() and not contents.storage.nbytes():
            raise ValuesLost("its inputs were freed before the check; trace it without offloading")
        if contents.storage is contents.history.storage:
            return alias
        value = torch.empty(0, dtype=alias.dtype, device=alias.device)
        value.set_(contents.storage, alias.storage_offset(), alias.shape, alias.stride())
        value = value.conj() if alias.is_conj() else value
        return -value if alias.is_neg() else value

    def later_writes(self) -> list[StorageWrite]:
        if self._contents is None:
            return []
        history = self._contents.history
        count = history.count - self._contents.since
        return list(history.writes)[-count:] if count else []

    def was_read_after_a_write(self) -> bool:
        return self._contents is not None and self._contents.history.read_at > self._contents.since

    def is_overwritten(self) -> bool:
        """Whether the program's own tensor now holds other values."""
        if not self.later_writes() or not self._alias.untyped_storage().nbytes():
            return False
        return not same_values(self.value(), self._alias)


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(
        ((first == second) | ((first != first) & (second != second))).all()
    )


class Memory:
    """Hands out snapshots, and keeps them true as the program writes."""

    def __init__(self) -> None:
        self._histories: weakref.WeakValueDictionary[int, _History] = weakref.WeakValueDictionary()
        self.budget = MemoryBudget()

    @property
    def has_snapshots(self) -> bool:
        return bool(self._histories)

    def snapshot(self, tensor: Tensor) -> Snapshot:
        alias = tensor.detach()
        if tensor.layout != torch.strided:
            return Snapshot(alias.clone(), None)
        storage = tensor.untyped_storage()
        key = internals.storage_id(storage)
        history = self._histories.get(key)
        if history is None:
            history = self._histories[key] = _History(storage)
        contents = history.current()
        if contents is None:
            contents = _Contents(history)
            history.current = weakref.ref(contents)
        return Snapshot(alias, contents)

    def note_read(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None and (history := self._histories.get(internals.storage_id(storage))):
            history.read_at = history.count

    def before_write(
        self, storage: torch.UntypedStorage, describe: Callable[[], StorageWrite]
    ) -> None:
        """Call before the storage may change. Costs nothing unless a snapshot needs it."""
        history = self._histories.get(internals.storage_id(storage))
        if history is None:
            return
        if (contents := history.current()) is not None:
            fits = self.budget.allows(storage.device, storage.nbytes())
            contents.storage = storage.clone() if fits else None
            history.current = lambda: None
        history.writes.append(describe())
        history.count += 1


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for tensors that have no one block of memory: sparse ones, wrappers, subclasses."""
    if tensor.layout != torch.strided or not internals.is_ordinary(tensor):
        return None
    return tensor.untyped_storage()


def address_of(tensor: Tensor) -> tuple[object, ...] | None:
    """Equal for tensors that show the same memory in the same way, while that memory lives."""
    if (storage := storage_of(tensor)) is None:
        return None
    geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return (internals.storage_id(storage), tensor.dtype, tensor.requires_grad, *geometry)
