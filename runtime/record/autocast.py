"""The autocast state around a call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Autocast:
    dtypes: dict[str, torch.dtype | None]
    """For each device type, the dtype that autocast lowers to, or None when it is off."""

    @classmethod
    def capture(cls, devices: Iterable[torch.device]) -> Autocast:
        return cls(
            {
                kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
                for kind in {device.type for device in devices}
            }
        )

    def applied(self, *, enabled: bool) -> contextlib.AbstractContextManager[None]:
        is_wanted = enabled and any(self.dtypes.values())
        if is_wanted or any(map(torch.is_autocast_enabled, self.dtypes)):
            return self._switched(enabled=enabled)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _switched(self, *, enabled: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, dtype in self.dtypes.items():
                wanted = enabled and dtype is not None
                if wanted or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, wanted, cache_enabled=False))
            yield
