"""Chooses the device of `gradlint test`, and readies a process to work on it."""

from __future__ import annotations

import contextlib
import importlib
import random
import sys

import torch

from gradlint.core.options import UnsupportedTorch
from gradlint.runtime.replay.isolation import guarding_device

_LOADED_LATE = ("torch._dynamo", "torch.fx.experimental.symbolic_shapes")
"""torch imports these at first use, which would cost each Function seconds of its time."""


def choose(asked: str | None) -> str:
    if asked is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        kind = torch.device(asked).type
    except RuntimeError as error:
        raise UnsupportedTorch(f"`--device {asked}` is no device, such as cpu or cuda:1") from error
    backend = getattr(torch, kind, None)
    if not (hasattr(backend, "is_available") and getattr(torch, kind).is_available()):
        raise UnsupportedTorch(f"`--device {asked}`: this torch finds no such device here")
    return "cpu" if kind == "cpu" else asked


def preload() -> None:
    for name in _LOADED_LATE:
        importlib.import_module(name)


def torch_version() -> str:
    return str(torch.__version__)


def rehearse(device: str) -> None:
    place = torch.device(device)
    if place.type != "cpu" and place.index is not None:
        torch.accelerator.set_device_index(place.index)  # Kernels launch on the current device.
    with torch.enable_grad():
        torch.ones(1, device=place, requires_grad=True).sum().backward()


def guarded(device: str) -> contextlib.AbstractContextManager[object]:
    """An invented index must not end in a device-side assert, after which no call would run."""
    return contextlib.nullcontext() if device == "cpu" else guarding_device()


def reset(seed: int) -> None:
    torch.set_grad_enabled(True)  # An import may have switched it off.
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
