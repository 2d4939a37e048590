"""Carries the messages of one run between ranks, in rounds that every rank takes part in.

Each round tells every rank how all stand. So all learn in the same round that one has raised, or
that all wait for what none will send, and no timeout has to tell them.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gradlint.runtime.ranks.team import Parcel, Team, TeamLost
from gradlint.runtime.record.memory import ValuesLost
from gradlint.runtime.record.skip_reasons import TOO_LITTLE_MEMORY, ReplayRefused
from gradlint.runtime.replay.replay import ReplayError

_Result = TypeVar("_Result")
_MISMATCHED = "called again, its ranks did not make the same collectives; make them unconditional"
_OUTSIDER = "its ranks use different groups; give each collective a Function of its own"
_CRASHED = "gradlint itself failed to check it; please report that"


class Abandoned(ReplayRefused):
    """Every rank of the team has given up the same run, and they are still in step."""


class _Letter(NamedTuple):
    parcels: list[tuple[Hashable, Parcel]]
    has_sent: bool
    is_done: bool
    failure: str | None


class Post:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._outbox: dict[int, list[tuple[Hashable, Parcel]]] = {r: [] for r in team.ranks}
        self._inbox: dict[Hashable, collections.deque[Parcel]]
        self._inbox = collections.defaultdict(collections.deque)

    def send(self, rank: int, channel: Hashable, tensor: Tensor) -> None:
        if rank not in self._outbox:
            raise ReplayRefused(_OUTSIDER)
        self._outbox[rank].append((channel, Parcel(tensor)))

    def receive(self, rank: int, channel: Hashable, like: Tensor) -> Tensor:
        """`like` is what this rank expects, should there be nobody to ask."""
        while not self._inbox[rank, channel]:
            self._round(is_done=False)
        return self._inbox[rank, channel].popleft().opened().to(like.device)

    def run(self, work: Callable[[], _Result]) -> _Result:
        """Returns on every rank, or raises on every rank."""
        try:
            result = work()
        except (Abandoned, TeamLost):
            raise
        except (ReplayRefused, ValuesLost) as error:
            self._round(is_done=True, failure=str(error) or _CRASHED)
        except ReplayError as error:
            self._round(is_done=True, failure=error.reason)
        except (MemoryError, torch.OutOfMemoryError):
            self._round(is_done=True, failure=TOO_LITTLE_MEMORY)
        except Exception as error:
            try:
                self._round(is_done=True, failure=_CRASHED)
            except Abandoned:
                raise error from None
        while not self._round(is_done=True):
            pass
        return result

    def _round(self, *, is_done: bool, failure: str | None = None) -> bool:
        """Whether every rank is done."""
        outbox, self._outbox = self._outbox, {rank: [] for rank in self._outbox}
        has_sent = any(outbox.values())
        letters = self._team.exchange(
            {rank: _Letter(parcels, has_sent, is_done, failure) for rank, parcels in outbox.items()}
        )
        for rank, letter in letters.items():
            if letter.failure is not None:
                raise Abandoned(letter.failure)
            for channel, parcel in letter.parcels:
                self._inbox[rank, channel].append(parcel)
        if all(letter.is_done for letter in letters.values()):
            return True
        if not any(letter.has_sent for letter in letters.values()):
            raise Abandoned(_MISMATCHED)
        return False


class Echo:
    """Stands in for the post where a rank runs alone: every peer seems to be this rank again."""

    def send(self, rank: int, channel: Hashable, tensor: Tensor) -> None:
        pass

    def receive(self, rank: int, channel: Hashable, like: Tensor) -> Tensor:
        return like.detach().clone()
