"""`@pytest.mark.gradlint(ignore=..., expect=...)`: what a test says of its own findings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pytest

from gradlint.catalog import all_rules, selector_problem, selects
from gradlint.config import ConfigError, Settings
from gradlint.core.findings import Finding
from gradlint.pytest_plugin.constants import RULES_MARKER

_USAGE = f'as in `@pytest.mark.{RULES_MARKER}(ignore="GL502", expect=["GL501"])`'


@dataclass(frozen=True)
class Marks:
    ignore: tuple[str, ...] = ()
    expect: tuple[str, ...] = ()

    def cover(self, finding: Finding) -> bool:
        return any(_names(selector, finding) for selector in (*self.ignore, *self.expect))

    def unmet(self, findings: Sequence[Finding]) -> list[str]:
        return [each for each in self.expect if not any(_names(each, f) for f in findings)]


def marks_of(item: pytest.Item, settings: Settings) -> Marks:
    """The markers of a test, its class and its module together. A silenced rule is not expected."""
    expect = [
        selector
        for selector in _selectors(item, "expect")
        if any(selects(selector, r) and settings.enables(r, None) for r in all_rules().values())
    ]
    return Marks(tuple(_selectors(item, "ignore")), tuple(expect))


def _names(selector: str, finding: Finding) -> bool:
    return selects(selector, all_rules()[finding.code])


def _selectors(item: pytest.Item, key: str) -> Iterator[str]:
    for mark in item.iter_markers(RULES_MARKER):
        if mark.args or not mark.kwargs or mark.kwargs.keys() - {"ignore", "expect"}:
            raise ConfigError(f"the marker takes `ignore` and `expect`, {_USAGE}")
        given = mark.kwargs.get(key, ())
        rules = given.replace(",", " ").split() if isinstance(given, str) else given
        if not isinstance(rules, (list, tuple, set)) or not all(isinstance(r, str) for r in rules):
            raise ConfigError(f"the marker's `{key}` takes rules, {_USAGE}")
        for selector in rules:
            if problem := selector_problem(selector):
                raise ConfigError(f"in the marker's `{key}`: {problem}")
            yield selector
