"""The state of the random generators that a call may draw from."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")


@dataclass(frozen=True)
class RandomState:
    devices: dict[torch.device, Tensor]
    generators: tuple[tuple[torch.Generator, Tensor], ...] = ()
    python: Any = None
    numpy: Any = None

    @classmethod
    def capture(
        cls,
        devices: Iterable[torch.device],
        generators: Iterable[torch.Generator] = (),
        *,
        beyond_torch: bool = False,
    ) -> RandomState:
        numpy_random = sys.modules.get("numpy.random") if beyond_torch else None
        return cls(
            {device: _device_state(device) for device in {CPU, *devices}},
            tuple((generator, generator.get_state()) for generator in generators),
            random.getstate() if beyond_torch else None,
            numpy_random.get_state() if numpy_random else None,
        )

    def now(self) -> RandomState:
        """The present state of the same generators."""
        generators = [generator for generator, _ in self.generators]
        return self.capture(self.devices, generators, beyond_torch=self.python is not None)

    def restore(self) -> None:
        for device, state in self.devices.items():
            if device == CPU:
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)
        for generator, state in self.generators:
            generator.set_state(state)
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)

    def advance(self) -> None:
        """Move the same generators on, as a training step would between forward and backward."""
        for device in self.devices:
            torch.rand(7, device=device)
        for generator, _ in self.generators:
            torch.rand(7, generator=generator, device=generator.device)
        if self.python is not None:
            random.random()
        if self.numpy is not None:
            sys.modules["numpy.random"].random(7)


def _device_state(device: torch.device) -> Tensor:
    if device == CPU:
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state
