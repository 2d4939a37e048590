"""What became of an autograd node."""

import enum


class Status(str, enum.Enum):
    VERIFIED = "verified"
    FAILED = "failed"
    SURROGATE = "surrogate"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"
