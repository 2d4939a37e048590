"""A Function or op that `gradlint test` has found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Subject:
    name: str
    """Its key in the report: `module.Name`, or `namespace::op`."""
    target: Any
    """The Function class, or the op."""
    module: str
    """Where it is defined."""
