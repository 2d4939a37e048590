"""Whether the tracer may keep more tensors without starving the program of memory."""

from __future__ import annotations

import psutil
import torch

RESERVED_SHARE = 0.15
"""The share of a device's memory that the tracer leaves free."""
_BYTES_BETWEEN_LOOKS = 64 << 20


def free_and_total(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free + cached, total
    memory = psutil.virtual_memory()
    # A busy machine is no reason to check nothing, so others' memory is not in the total.
    return memory.available, memory.available + psutil.Process().memory_info().rss


class MemoryBudget:
    def __init__(self) -> None:
        self._credit: dict[torch.device, int] = {}

    def allows(self, device: torch.device, size: int) -> bool:
        if self._credit.get(device, -1) < size:
            free, total = free_and_total(device)
            spare = free - int(RESERVED_SHARE * total)
            if spare < size:
                return False
            self._credit[device] = min(spare, size + _BYTES_BETWEEN_LOOKS)
        self._credit[device] -= size
        return True
