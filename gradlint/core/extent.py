"""Everywhere that one finding occurred, which the visual report links it to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

Place = tuple[str, str, str, int]
"""Module path, op, file and line. All the calls from one place share an entry."""


class ParameterPlace(NamedTuple):
    module: str
    """The path of the module that holds it, as in a `Place`; empty if that is not known."""
    name: str


@dataclass(frozen=True)
class Extent:
    calls: frozenset[Place] = frozenset()
    parameters: frozenset[ParameterPlace] = frozenset()
    functions: frozenset[str] = frozenset()
    """The custom Functions, by their names in the summary."""

    def __or__(self, other: Extent) -> Extent:
        return Extent(
            self.calls | other.calls,
            self.parameters | other.parameters,
            self.functions | other.functions,
        )

    @property
    def modules(self) -> list[str]:
        """The paths of the modules that made the calls, with `h.2` before `h.10`."""
        paths = {place[0] for place in self.calls} - {""}
        return sorted(paths, key=lambda path: [_in_order(name) for name in path.split(".")])


def _in_order(name: str) -> tuple[str, int, str]:
    stem = name.rstrip("0123456789")
    return stem, len(name), name
