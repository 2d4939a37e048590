"""Puts a storage's bytes elsewhere: an accelerator's on the host, and the host's in a file."""

from __future__ import annotations

import ctypes
import tempfile
import threading
import weakref
from collections.abc import Callable

import torch
from torch import UntypedStorage

from gradlint.runtime.record.memory_budget import MemoryBudget
from gradlint.runtime.record.random_state import CPU

Spilled = Callable[[], UntypedStorage]
"""Gives the bytes back, on the host."""


class _File:
    """A temporary file without a name, which is deleted with the last storage in it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def write(self, storage: UntypedStorage) -> Spilled:
        size = storage.nbytes()
        with self._lock:
            start = self._file.seek(0, 2)
            self._file.write(_bytes_of(storage))
            self._file.flush()
        return lambda: self._read(start, size)

    def _read(self, start: int, size: int) -> UntypedStorage:
        storage = torch.empty(size, dtype=torch.uint8, device=CPU).untyped_storage()
        with self._lock:
            self._file.seek(start)
            self._file.readinto(_bytes_of(storage))
        return storage


def _bytes_of(storage: UntypedStorage) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())


def moved(storage: UntypedStorage, device: torch.device) -> UntypedStorage:
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.to(device).untyped_storage()


class Spiller:
    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._file: Callable[[], _File | None] = lambda: None

    def spill(self, storage: UntypedStorage) -> Spilled | None:
        """None if there is room nowhere."""
        if (device := storage.device) != CPU:
            # Another stream may still be writing it.
            torch.accelerator.synchronize(device)
            copy = storage = moved(storage, CPU)
            if self._budget.is_roomy(CPU, copy.nbytes()):
                return lambda: copy
        try:
            file = self._file() or _File()
            self._file = weakref.ref(file)
            return file.write(storage)
        except OSError:
            return None
