"""A fault of the training loop, and the finding that is made of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Module

from gradlint.core.findings import Finding, Location, Related, Severity
from gradlint.core.names import quoted
from gradlint.runtime.codes import RuntimeRule
from gradlint.runtime.sites import Line
from gradlint.runtime.source.definitions import location_of
from gradlint.runtime.source.parameter_names import extent_of

NAMES_KEPT = 100
_UNSETTLED = "; the trace ended early, and a later step may change this"


@dataclass
class LoopFault:
    rule: RuntimeRule
    message: str
    """`{names}` stands for the names of `leaves`."""
    line: Line | Location | None
    """Where the user would edit."""
    step: int
    """When it showed: the number of the backward pass or optimiser step that the message names."""
    leaves: Sequence[Tensor | None] = ()
    """The parameters that are harmed."""
    related: Sequence[tuple[Line | Location | None, str]] = ()
    evidence: dict[str, Any] = field(default_factory=dict)
    help: str | None = None
    is_note: bool = False
    """The program may well mean it."""
    is_open: bool = False
    """A later step could withdraw it. The trace goes on while a fault is open, and reports a
    note unless the program reaches its own end."""
    may_be_staged: bool = False
    """Only the source suggests that a later stage could withdraw it. It is then treated as an open
    fault, except in a block that has run to its end."""
    needs_more_steps: bool = False
    """The fault has done little harm yet, so it is a note if the program ends here."""
    names: Sequence[str] | None = None
    """In place of the names that `leaves` have in their modules."""

    def finding(
        self,
        name_of: Callable[[Tensor], str],
        models: Sequence[Module] = (),
        *,
        may_go_on: bool = False,
        is_stopped: bool = False,
    ) -> Finding:
        """The finding for this fault, which is a note if the trace ends too early to settle it.

        `may_go_on` says that the program may run steps which the trace will not see, and
        `is_stopped` that gradlint, not the user, ends the trace here.
        """
        leaves = [leaf for leaf in self.leaves if leaf is not None]
        names = [*map(name_of, leaves)] if self.names is None else [*self.names]
        location = _located(self.line)
        related = {_located(line): message for line, message in self.related}
        is_unsettled = (self.is_open and may_go_on) or (self.may_be_staged and is_stopped)
        is_note = self.is_note or is_unsettled or (self.needs_more_steps and not may_go_on)
        message = self.message.replace("{names}", quoted(names) or "the parameters")
        return self.rule.finding(
            message + _UNSETTLED if is_unsettled else message,
            subject=names[0] if names else self.evidence.get("op", "the training loop"),
            location=location,
            related=[Related(at, text) for at, text in related.items() if at and at != location],
            evidence={"parameters": names[:NAMES_KEPT], "step": self.step, **self.evidence},
            impact=self.rule.impact,
            help=self.help or self.rule.help,
            severity=Severity.NOTE if is_note else None,
            extent=extent_of(models, list(zip(leaves, names, strict=True))),
        )


def _located(line: Line | Location | None) -> Location | None:
    return line if isinstance(line, Location) else location_of(line)
