"""The state of the random generators that a call may draw from."""

from __future__ import annotations

import dataclasses
import random
import sys
from collections.abc import Collection, Iterable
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
    stand_ins: dict[torch.device, torch.Generator] = dataclasses.field(default_factory=dict)
    """What replays draw from, for the devices whose own generator they must leave alone."""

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
        return dataclasses.replace(
            self,
            devices={device: _device_state(device) for device in self.devices},
            generators=tuple((each, each.get_state()) for each, _ in self.generators),
            python=self.python and random.getstate(),
            numpy=self.numpy and sys.modules["numpy.random"].get_state(),
        )

    def restore(self) -> None:
        for device, state in self.devices.items():
            if device == CPU:
                torch.set_rng_state(state)
            elif not torch.equal(_device_state(device), state):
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

    def privately(self, devices: Collection[torch.device]) -> RandomState:
        """The same state, with generators of its own in place of these devices' default ones."""
        own = {device: torch.Generator(device) for device in devices}
        return dataclasses.replace(
            self,
            devices={device: state for device, state in self.devices.items() if device not in own},
            generators=(*self.generators, *((own[d], self.devices[d]) for d in own)),
            stand_ins=own,
        )


NO_RANDOM_STATE = RandomState({})


def _device_state(device: torch.device) -> Tensor:
    if device == CPU:
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state
