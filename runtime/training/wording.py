"""Makes a finding of what a rule of the loop has seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Module

from gradlint.core.findings import Finding, Related, Severity
from gradlint.core.names import quoted
from gradlint.runtime.codes import RuntimeRule
from gradlint.runtime.sites import Line
from gradlint.runtime.source.definitions import location_of
from gradlint.runtime.source.parameter_names import extent_of

_NAMES_KEPT = 100


@dataclass
class LoopFault:
    rule: RuntimeRule
    message: str
    """`{names}` stands for the parameters."""
    line: Line | None
    step: int
    leaves: Sequence[Tensor | None] = ()
    related: Sequence[tuple[Line | None, str]] = ()
    evidence: dict[str, Any] = field(default_factory=dict)
    help: str | None = None
    is_note: bool = False

    def finding(self, name_of: Callable[[Tensor], str], models: Sequence[Module] = ()) -> Finding:
        named = [(leaf, name_of(leaf)) for leaf in self.leaves if leaf is not None]
        names = [name for _, name in named]
        location = location_of(self.line)
        related = {location_of(line): message for line, message in self.related}
        return self.rule.finding(
            self.message.replace("{names}", quoted(names) or "the parameters"),
            subject=names[0] if names else "the training loop",
            location=location,
            related=[Related(at, text) for at, text in related.items() if at and at != location],
            evidence={"parameters": names[:_NAMES_KEPT], "step": self.step, **self.evidence},
            impact=self.rule.impact,
            help=self.help or self.rule.help,
            severity=Severity.NOTE if self.is_note else None,
            extent=extent_of(models, named),
        )
