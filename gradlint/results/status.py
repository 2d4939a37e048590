"""What became of an autograd node."""

import enum
from typing import NamedTuple


class Status(str, enum.Enum):
    VERIFIED = "verified"
    FAILED = "failed"
    SURROGATE = "surrogate"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


class NodeGroup(NamedTuple):
    """The key under which nodes are counted. Verified and failed nodes need only their status."""

    status: Status
    subject: str = ""
    """The op or Function, without its module."""
    cause: str = ""
    """Why the nodes were neither verified nor failed."""

    @property
    def reason(self) -> str:
        return f"{self.subject}: {self.cause}" if self.subject else self.cause
