"""Copy-on-write snapshots: a tensor's values are copied only when something may change them."""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.record.memory_budget import MemoryBudget
from gradlint.runtime.record.skip_reasons import TOO_LITTLE_MEMORY
from gradlint.runtime.record.spill import Spilled, Spiller, moved
from gradlint.runtime.sites import Site

if TYPE_CHECKING:
    from gradlint.runtime.record.callee import Callee

_WRITES_REMEMBERED = 16
_LEAST_SPILLED = 1 << 14
DATA_ASSIGNMENT = "an assignment to `.data`"
"""The one write that leaves the memory as it is, and points the tensor at other memory."""
_FREED = "its inputs were freed before the check; trace it without offloading"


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
        self.is_large = storage.nbytes() >= _LEAST_SPILLED
        self.snapshots: list[weakref.ref[Snapshot]] = []
        """The snapshots that share this storage. Listed only for a large one."""
        self.last: _Contents | None = None
        """What it held in the end, once it has been emptied."""

    def references(self) -> int:
        return sys.getrefcount(self.storage)

    def is_abandoned(self, snapshots: int) -> bool:
        """Whether nothing but these snapshots refers to it, by a tensor or by the storage."""
        is_unseen = internals.tensors_on(self.storage) == snapshots
        return is_unseen and self.references() == _own_references()


@functools.cache
def _own_references() -> int:
    """Measured, since it differs between versions of Python and of torch."""
    tensor = torch.empty(1, device="cpu")
    history = _History(tensor.untyped_storage())
    return history.references()


class _Contents:
    """What a storage held between two writes."""

    def __init__(self, since: int) -> None:
        self.since = since
        self.is_in_place = True
        self.copy: torch.UntypedStorage | Spilled | None = None

    def keep(self, copy: torch.UntypedStorage | Spilled | None) -> None:
        self.copy, self.is_in_place = copy, False

    def read(self, like: Tensor, device: torch.device | None) -> Tensor:
        if self.copy is None:
            raise ValuesLost(TOO_LITTLE_MEMORY)
        storage = self.copy if isinstance(self.copy, torch.UntypedStorage) else self.copy()
        if like.numel() and not storage.nbytes():
            raise ValuesLost(_FREED)
        if device is not None and storage.device != device:
            storage = moved(storage, device)
        value = torch.empty(0, dtype=like.dtype, device=storage.device)
        value.set_(storage, like.storage_offset(), like.shape, like.stride())
        value = value.conj() if like.is_conj() else value
        return -value if like.is_neg() else value


class Snapshot:
    """A tensor as it was at one moment, with its strides."""

    __slots__ = ("__weakref__", "_alias", "_contents", "_history", "pinned")

    def __init__(self, alias: Tensor, history: _History | None) -> None:
        self._alias = alias
        self._history = history
        self._contents = history.current() if history else None
        self.pinned: Tensor | None = None
        """The gradient itself: the engine reuses its memory unless someone else refers to it."""

    @property
    def like(self) -> Tensor:
        """A tensor with the same shape, strides, dtype and device. Its values must not be read."""
        return self._alias

    def value(self) -> Tensor:
        return self._read(self._alias.device)

    def value_anywhere(self) -> Tensor:
        """On the host, if it was spilled."""
        return self._read(None)

    def _read(self, device: torch.device | None) -> Tensor:
        alias, history, contents = self._alias, self._history, self._contents
        if history is None or contents is None:
            return alias
        # A tensor of its own keeps another thread from emptying the storage meanwhile.
        value = alias.detach() if history.is_large else alias
        if not contents.is_in_place:
            return contents.read(alias, device)
        if alias.numel() and not history.storage.nbytes():
            raise ValuesLost(_FREED)
        return value

    def without_values(self) -> Snapshot:
        like = self._alias
        shape = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        return _Dropped(shape, None)

    def later_writes(self) -> list[StorageWrite]:
        if self._history is None or self._contents is None:
            return []
        count = self._history.count - self._contents.since
        return list(self._history.writes)[-count:] if count else []

    def was_read_after_a_write(self) -> bool:
        history, contents = self._history, self._contents
        return history is not None and contents is not None and history.read_at > contents.since

    def is_overwritten(self) -> bool:
        """Whether the program's own tensor now holds other values."""
        if self._history is None or not self.later_writes():
            return False
        now = self._alias.detach()
        if (last := self._history.last) is not None:
            now = last.read(now, now.device)
        return bool(now.untyped_storage().nbytes()) and not same_values(self.value(), now)


class _Dropped(Snapshot):
    def _read(self, device: torch.device | None) -> Tensor:
        raise ValuesLost("its values were dropped once it had been verified")


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(
        ((first == second) | ((first != first) & (second != second))).all()
    )


class Memory:
    """Hands out snapshots, and keeps them true as the program writes."""

    def __init__(self) -> None:
        self._histories: weakref.WeakValueDictionary[int, _History] = weakref.WeakValueDictionary()
        self.budget = MemoryBudget()
        self._spiller = Spiller(self.budget)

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
            self.note_allocation(tensor.device, storage.nbytes())
            history = self._histories[key] = _History(storage)
        if (contents := history.current()) is None:
            contents = _Contents(history.count)
            history.current = weakref.ref(contents)
        snapshot = Snapshot(alias, history)
        if history.is_large:
            history.snapshots.append(weakref.ref(snapshot))
        return snapshot

    def note_allocation(self, device: torch.device, size: int) -> None:
        """As a device fills up, the tracer leaves it."""
        if self.budget.is_due(device, size):
            self.budget.look(device)
            if self.budget.is_short(device):
                self.vacate(device)

    def vacate(self, device: torch.device | None = None) -> bool:
        """Spill all that only the tracer keeps there, or anywhere. False if there was nothing."""
        histories = [each for each in self._histories.values() if each.is_large]
        return sum(self._spill(h) for h in histories if device in (None, h.storage.device)) > 0

    def _spill(self, history: _History) -> bool:
        snapshots = [each for ref in history.snapshots if (each := ref()) is not None]
        history.snapshots, has_freed = list(map(weakref.ref, snapshots)), False
        for each in snapshots:
            if each.pinned is not None and not internals.is_held_by_torch(each.pinned):
                each.pinned = None
            if each._contents and isinstance(each._contents.copy, torch.UntypedStorage):
                each._contents.keep(self._spiller.spill(each._contents.copy))
                has_freed = True
        is_whole = history.storage.resizable() and history.storage.nbytes()
        if not (is_whole and history.is_abandoned(len(snapshots))):
            return has_freed
        history.last = history.current() or _Contents(history.count)
        history.last.keep(self._spiller.spill(history.storage))
        del self._histories[internals.storage_id(history.storage)]
        # Emptied, it still gives the snapshots their shapes. Another thread may be reading by now.
        if history.is_abandoned(len(snapshots)):
            history.storage.resize_(0)
        return True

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
            size, device = storage.nbytes(), storage.device
            self.note_allocation(device, size)
            has_room = not history.is_large or (
                not self.budget.is_short(device) and self.budget.fits(device, size)
            )
            contents.keep(storage.clone() if has_room else self._spiller.spill(storage))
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
