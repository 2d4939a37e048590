"""The ranks that check a call together, on connections of their own with a timeout.

The program's process groups are never used: one that has timed out cannot be used again.
"""

from __future__ import annotations

import pickle
import time
import weakref
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradlint.runtime import internals
from gradlint.runtime.record.skip_reasons import ReplayRefused

_Value = TypeVar("_Value")
Ranks = tuple[int, ...]

_POLL = 0.01
_HEADER, _FRAME = 8, 4096
_ABSENT = (
    "it communicates, and another rank did not join its check in time; "
    "trace every rank with the same options, or raise `--replay-timeout`"
)
_NO_GLOO = "it communicates, and its check needs gloo; use a build of torch that has it"
_teams: weakref.WeakKeyDictionary[object, dict[Ranks, Team]] = weakref.WeakKeyDictionary()
"""By the default group, so that they go when it is destroyed."""


class TeamLost(ReplayRefused):
    """A rank is absent or dead. Nobody waits for this team again."""


def team_of(ranks: Ranks, seconds: float) -> Team:
    teams = _teams.setdefault(dist.group.WORLD, {})
    if ranks not in teams:
        teams[ranks] = Team(ranks)
    teams[ranks].seconds = seconds
    return teams[ranks]


class Team:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.rank = ranks, dist.get_rank()
        self.seconds = 0.0
        """The longest wait for another rank."""
        self.on_exchange: Callable[[], object] = float
        """Told before each wait, so that the supervisor does not take it for a hang."""
        self._group: Any = None
        self._lost = None if dist.is_gloo_available() else _NO_GLOO

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value, in the order of the ranks."""
        return list(self.exchange(dict.fromkeys(self.ranks, value)).values())

    def exchange(self, values: Mapping[int, _Value]) -> dict[int, _Value]:
        """Send each rank its value, and return what each has sent."""
        if self._lost is not None:
            raise TeamLost(self._lost)
        self.on_exchange()
        # Whatever interrupts an exchange leaves the connections in an unknown state.
        group, self._group, self._lost = self._group, None, _ABSENT
        others = [rank for rank in self.ranks if rank != self.rank]
        try:
            with internals.unobserved(), internals.outside_dispatch_modes():
                received = {}
                if others:
                    group = group or self._connect()
                    received = self._swap(group, {r: pickle.dumps(values[r]) for r in others})
        except (RuntimeError, OSError):
            del group  # Closing it tells the others.
            raise TeamLost(_ABSENT) from None
        self._group, self._lost = group, None
        return {r: pickle.loads(received[r]) if r in received else values[r] for r in self.ranks}

    def hang_up(self) -> None:
        self._group, self._lost = None, self._lost or _ABSENT

    def _connect(self) -> Any:
        # A store may outlive its process group.
        visit = internals.store_under("gradlint").add(f"{self.ranks}/visits/{self.rank}", 1)
        store = internals.store_under(f"gradlint/{self.ranks}/{visit}")
        deadline = time.monotonic() + self.seconds
        if store.add("present", 1) == len(self.ranks):
            store.compare_set("decision", "", "meet")
        while not store.check(["decision"]) and time.monotonic() < deadline:
            time.sleep(_POLL)
        # The first decision stands, so a rank that comes late does not wait in its turn.
        if store.compare_set("decision", "", "part") != b"meet":
            raise TimeoutError
        place = self.ranks.index(self.rank)
        return internals.gloo_group(store, place, len(self.ranks), timedelta(seconds=self.seconds))

    def _swap(self, group: Any, payloads: Mapping[int, bytes]) -> dict[int, bytearray]:
        """Most messages fit in a first frame of fixed size, which also gives their length."""
        framed = {r: len(p).to_bytes(_HEADER, "big") + p for r, p in payloads.items()}
        heads = {rank: bytearray(_FRAME) for rank in payloads}
        self._transfer(group, {r: p[:_FRAME].ljust(_FRAME) for r, p in framed.items()}, heads)
        ends = {r: _HEADER + int.from_bytes(head[:_HEADER], "big") for r, head in heads.items()}
        tails = {rank: bytearray(max(end - _FRAME, 0)) for rank, end in ends.items()}
        self._transfer(group, {r: p[_FRAME:] for r, p in framed.items()}, tails)
        return {rank: (heads[rank] + tails[rank])[_HEADER:end] for rank, end in ends.items()}

    def _transfer(
        self, group: Any, sent: Mapping[int, bytes], buffers: Mapping[int, bytearray]
    ) -> None:
        works = []
        for rank, payload in sent.items():
            place = self.ranks.index(rank)
            works += [group.recv([_over(buffers[rank])], place, 0)] if buffers[rank] else []
            works += [group.send([_over(bytearray(payload))], place, 0)] if payload else []
        deadline = time.monotonic() + self.seconds
        for work in works:
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), _POLL)))


def _over(buffer: bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


class Parcel:
    """A tensor's values as plain bytes, which any rank can open."""

    def __init__(self, tensor: Tensor) -> None:
        self._dtype, self._shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
        self._bytes = bytearray(tensor.numel() * tensor.element_size())
        self.opened().copy_(tensor.detach())

    def opened(self) -> Tensor:
        dtype = getattr(torch, self._dtype)
        if not self._bytes:
            return torch.empty(self._shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self._bytes, dtype=dtype).view(self._shape)
