"""Whether the tracer may keep more tensors without starving the program of memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

RESERVED_SHARE = 0.15
"""The share of a device's memory that the tracer leaves free."""
_BYTES_BETWEEN_LOOKS = 64 << 20
_ROOT = Path("/")
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""By file system: the limit, the usage, and the prefix of the statistics that count subgroups."""


def free_and_total(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allocated = torch.cuda.memory_allocated(device)
        cached = torch.cuda.memory_reserved(device) - allocated
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return max(0, min(free + cached, allowed - allocated)), allowed
    free = min([psutil.virtual_memory().available, *_room_in_cgroups()])
    # A busy machine is no reason to check nothing, so others' memory is not in the total.
    return free, free + psutil.Process().memory_info().rss


def _room_in_cgroups() -> Iterator[int]:
    for folder, kind in _cgroups(_ROOT):
        limit, usage, prefix = _CGROUP_FILES[kind]
        try:
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
        except (OSError, ValueError):  # No controller at this level, or the limit is "max".
            continue
        # The usage includes the page cache, which the kernel drops before it kills.
        with contextlib.suppress(OSError, ValueError):
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            room += sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
        yield max(0, room)


@functools.cache
def _cgroups(root: Path) -> list[tuple[Path, str]]:
    """This process's groups and their ancestors, since any of them may hold the tightest limit."""
    own, found = {}, []
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
        for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
            mount, _, system = line.partition(" - ")
            (top, point), (kind, *_, options) = mount.split()[3:5], system.split()
            if kind in own and (kind == "cgroup2" or "memory" in options.split(",")):
                # A container's mount starts at its own group, not at the host's root.
                is_below = own[kind].is_relative_to(top)
                group = own[kind].relative_to(top) if is_below else PurePosixPath()
                found += [(root / point[1:] / each, kind) for each in (group, *group.parents)]
    return found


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
