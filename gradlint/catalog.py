"""The rules of both passes, by code."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from gradlint.core.extent import Extent
from gradlint.core.findings import Finding, Location, Related, Severity
from gradlint.core.names import did_you_mean
from gradlint.core.registry import modules_in

STATIC_RULES = "gradlint.rules"
RUNTIME_RULES = "gradlint.runtime.codes"


@dataclass(frozen=True)
class Rule:
    code: str
    name: str
    severity: Severity
    doc: str
    """Markdown: a one-line summary, the explanation, and a bad and a good example."""
    opt_in: bool = False
    """Off unless selected by its whole code or its name."""

    @property
    def summary(self) -> str:
        return self.doc.strip().partition("\n")[0]

    def finding(
        self,
        message: str,
        *,
        subject: str,
        location: Location | None,
        related: Iterable[Related] = (),
        evidence: Mapping[str, Any] | None = None,
        impact: str = "",
        help: str = "",
        severity: Severity | None = None,
        extent: Extent | None = None,
    ) -> Finding:
        return Finding(
            code=self.code,
            name=self.name,
            severity=severity or self.severity,
            message=message,
            subject=subject,
            location=location,
            related=tuple(related),
            evidence=dict(evidence or {}),
            impact=impact,
            help=help,
            extent=extent or Extent(),
        )


@functools.cache
def rule_modules(package: str) -> tuple[ModuleType, ...]:
    """The modules of `package` that define a `RULE`."""
    return tuple(module for module in modules_in(package) if hasattr(module, "RULE"))


@functools.cache
def all_rules() -> dict[str, Rule]:
    modules = rule_modules(STATIC_RULES) + rule_modules(RUNTIME_RULES)
    rules = {module.RULE.code: module.RULE for module in modules}
    return {code: rules[code] for code in sorted(rules)}


def selects(selector: str, rule: Rule) -> bool:
    """Whether a code, a code prefix, a rule name or `ALL` covers the rule."""
    return selector in ("ALL", rule.name) or (
        selector.startswith("GL") and rule.code.startswith(selector)
    )


def selector_problem(selector: str) -> str | None:
    """Why the selector covers no rule, if it covers none."""
    rules = all_rules().values()
    if any(selects(selector, rule) for rule in rules):
        return None
    known = [label for rule in rules for label in (rule.code, rule.name)]
    hint = did_you_mean(selector, known) or "; `gradlint rule` lists them"
    return f"unknown rule `{selector}`{hint}"
