"""What the command and its workers tell each other, and the folder that they tell it through.

A file arrives whole or not at all, whenever its writer dies, and survives code that closes or
writes to descriptors that are not its own.
"""

from __future__ import annotations

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradlint.core.options import TraceOptions

POLL_SECONDS = 0.01
REQUEST, REPLY, STATUS, STACK = "request", "reply", "status", "stack"


@dataclass(frozen=True)
class Start:
    """Import torch and the runtime. The reply is a `WorkerSetting`."""

    device: str | None


@dataclass(frozen=True)
class WorkerSetting:
    device: str
    interprets_triton: bool
    torch_version: str


@dataclass(frozen=True)
class ImportModule:
    """The reply says whether the process can still be forked."""

    module: str
    path: str | None
    first: tuple[str, ...]
    last: tuple[str, ...]
    """Folders for either end of `sys.path`."""
    seed: int


@dataclass(frozen=True)
class Fork:
    """The reply is the id of a copy, which listens at `folder`."""

    folder: Path


@dataclass(frozen=True)
class Rehearse:
    """Run a backward on the device, which fails in a copy of a process that has used a GPU."""

    device: str


@dataclass(frozen=True)
class List:
    """The reply is a `Listing`."""

    module: str
    is_whole: bool
    attributes: tuple[str, ...]


@dataclass(frozen=True)
class Listed:
    name: str
    """The name that the configuration knows it by."""
    attribute: str | None = None
    """The name that it was asked for by."""
    definition: str = ""
    """The qualified name of the Function's class, under which the tracer counts its nodes."""
    parameters: tuple[str, ...] = ()
    problem: str | None = None
    """Why it cannot be examined."""
    is_mistaken: bool = False
    """The attribute is missing, or is no Function."""


@dataclass(frozen=True)
class Listing:
    found: list[Listed]
    abstract: list[str]


@dataclass(frozen=True)
class Examine:
    """The reply is an `Examination`."""

    module: str
    listed: Listed
    options: TraceOptions
    seed: int
    device: str
    seconds: float


@dataclass(frozen=True)
class RequestRaised:
    """The reply to a request that raised."""

    description: str
    traceback: str = ""
    is_usage: bool = False
    """The configuration or an option is wrong, which ends the run."""


def post(folder: Path, slot: str, message: object) -> None:
    draft = folder / f"{slot}.draft"
    draft.write_bytes(pickle.dumps([message]))
    os.replace(draft, folder / slot)


def collect(folder: Path, slot: str) -> list[Any]:
    """The message that waits there, if any."""
    try:
        data = (folder / slot).read_bytes()
        (folder / slot).unlink()
    except (FileNotFoundError, PermissionError):  # The second: Windows is still moving it.
        return []
    messages: list[Any] = pickle.loads(data)
    return messages
