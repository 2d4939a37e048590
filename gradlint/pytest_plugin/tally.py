"""The tests' digests, added up."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

from gradlint.pytest_plugin.digest import Digest

_UNTRACED = "it ran, but not as a traced node"


class Reason(NamedTuple):
    test: str
    text: str

    def __str__(self) -> str:
        return f"{self.text} ({self.test})"


@dataclass
class FunctionTally:
    nodes: collections.Counter[str] = field(default_factory=collections.Counter)
    capped: int = 0
    resolution: float | None = None
    """The coarsest of any test."""
    fault: Reason | None = None
    doubt: Reason | None = None
    ran: Reason | None = None
    in_gradcheck: Reason | None = None

    @property
    def is_verified(self) -> bool:
        is_wrong = self.nodes["failed"] or self.nodes["surrogate"]
        return bool(self.nodes["verified"]) and not is_wrong and self.doubt is None

    @property
    def reason(self) -> Reason | None:
        """Why it is not verified."""
        is_wrong = self.nodes["failed"] or self.nodes["surrogate"]
        found = (self.fault if is_wrong else None, self.doubt, self.fault, self.ran)
        return next(filter(None, found), self.in_gradcheck)


class Tally:
    def __init__(self) -> None:
        self.tests = self.tests_with_backward = self.steps = self.silenced = self.baselined = 0
        self.nodes: collections.Counter[str] = collections.Counter()
        self.functions: dict[str, FunctionTally] = collections.defaultdict(FunctionTally)
        self.matches: collections.Counter[str] = collections.Counter()
        self.remarks: set[str] = set()
        self.tracer_errors: collections.Counter[str] = collections.Counter()

    def add(self, digest: Digest) -> None:
        self.tests += 1
        self.tests_with_backward += bool(digest["steps"])
        self.steps += digest["steps"]
        self.silenced += digest["has_silenced"]
        self.baselined += digest["baselined"]
        self.nodes.update(digest["nodes"])
        self.matches.update(digest["matches"])
        self.remarks.update(digest["remarks"])
        self.tracer_errors.update(digest["tracer_errors"])
        functions = self.functions
        for name, counts in digest["functions"].items():
            functions[name].nodes.update(counts)
        for name, calls in digest["capped"].items():
            functions[name].capped += calls
        for name, resolution in digest["resolutions"].items():
            functions[name].resolution = max(resolution, functions[name].resolution or 0.0)
        for attribute, reasons in (
            ("fault", digest["faults"]),
            ("doubt", digest["undecided"]),
            ("ran", dict.fromkeys(digest["ran"], _UNTRACED)),
            ("in_gradcheck", digest["in_gradcheck"]),
        ):
            for name, text in reasons.items():
                # The first by name, whichever worker was first.
                known, new = getattr(functions[name], attribute), Reason(digest["test"], text)
                setattr(functions[name], attribute, min(known or new, new))

    @property
    def undecided(self) -> dict[str, str]:
        return {name: str(f.doubt) for name, f in sorted(self.functions.items()) if f.doubt}

    @property
    def unmatched_only(self) -> list[str]:
        """The `--gradlint-only` patterns that matched in no test."""
        matched = {"custom"} if self.functions else set()
        return [each for each, tests in self.matches.items() if not (tests or each in matched)]
