"""Whether the tracer may keep more tensors without starving the program of memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

RESERVED_SHARE = 0.5
"""With less of a device free, the tracer keeps nothing there: one op may ask for that much."""
_SHARE_BETWEEN_LOOKS = 1 / 8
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
    """Asks a device how much is free only when a share of its last answer has been used."""

    def __init__(self) -> None:
        self._credit: dict[torch.device, int] = {}
        self._answers: dict[torch.device, tuple[int, int]] = {}

    def expire(self) -> None:
        """The program may since have allocated what the tracer does not see."""
        self._credit.clear()

    def is_due(self, device: torch.device, size: int) -> bool:
        """Books `size` more bytes, and says whether it is time to look again."""
        credit = self._credit[device] = self._credit.get(device, -1) - size
        return credit < 0

    def look(self, device: torch.device) -> None:
        self._answers[device] = free, _ = free_and_total(device)
        self._credit[device] = int(_SHARE_BETWEEN_LOOKS * free)

    def is_short(self, device: torch.device) -> bool:
        """At the last look."""
        free, total = self._answers[device]
        return free < RESERVED_SHARE * total

    def is_roomy(self, device: torch.device, size: int) -> bool:
        """Books `size` more bytes, and says whether they may stay."""
        if self.is_due(device, size):
            self.look(device)
        return not self.is_short(device)

    def fits(self, device: torch.device, size: int) -> bool:
        """Whether `size` bytes can be had for a moment, while the program waits."""
        if size <= self._credit.get(device, -1):
            return True
        self.look(device)
        return size <= self._answers[device][0]
