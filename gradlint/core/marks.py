"""What ties a process to a traced run: its environment, and its mark in the run's folder.

Every Python process of the run imports this at start-up, so it imports next to nothing.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

FOLDER_VARIABLE = "GRADLINT_TRACE_FOLDER"
PLAN = "plan"
COMPARISON = "comparison"
"""The plan of a run that `gradlint compare` makes, which is observed and not traced."""
_CHECKOUT = "checkout"
STARTUP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "process", "startup")


def search_path(own: str) -> str:
    """A `PYTHONPATH` on which our `sitecustomize` comes first."""
    entries = own.split(os.pathsep) if own else []
    return os.pathsep.join([STARTUP, *(entry for entry in entries if entry != STARTUP)])


def traced_environment(environment: Mapping[str, str], folder: str) -> dict[str, str]:
    # The folder of a `gradlint trace` that the program itself runs takes precedence.
    path = search_path(environment.get("PYTHONPATH", ""))
    return {FOLDER_VARIABLE: folder, **environment, "PYTHONPATH": path}


def wants_tracer(folder: str) -> bool:
    """Under `gradlint test` there is no plan, and the workers start their own tracers."""
    return os.path.exists(os.path.join(folder, PLAN))


def wants_observer(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, COMPARISON))


def write_checkout(folder: str, work_tree: str, checkout: str) -> None:
    with open(os.path.join(folder, _CHECKOUT), "wb") as file:
        file.write(os.fsencode(f"{work_tree}\0{checkout}"))


def read_checkout(folder: str) -> list[str]:
    """The work tree and the checkout that stands in for it; empty unless under `--since`."""
    try:
        with open(os.path.join(folder, _CHECKOUT), "rb") as file:
            return os.fsdecode(file.read()).split("\0")
    except FileNotFoundError:
        return []


def arm(folder: str) -> None:
    """Mark this process as one that will start a tracer if it imports torch."""
    with contextlib.suppress(OSError):  # A process that outlives the run finds the folder gone.
        open(_mark(folder, os.getpid(), "armed"), "w").close()
        # Left by the program that this one replaced, for which the supervisor must not wait.
        os.remove(_mark(folder, os.getpid(), "state"))


def is_armed(folder: str, pid: int) -> bool:
    return os.path.exists(_mark(folder, pid, "armed"))


@contextlib.contextmanager
def replacing(folder: str) -> Iterator[None]:
    """Around an `exec`, which returns only if it fails. The new program must arm itself."""
    armed, replaced = (_mark(folder, os.getpid(), kind) for kind in ("armed", "replaced"))
    with contextlib.suppress(OSError):
        os.replace(armed, replaced)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            open(armed, "w").close()


def was_replaced(folder: str) -> bool:
    return os.path.exists(_mark(folder, os.getpid(), "replaced"))


def _mark(folder: str, pid: int, kind: str) -> str:
    return os.path.join(folder, f"{pid}.{kind}")
