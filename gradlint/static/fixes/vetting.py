"""Whether a fix works. One that does not is neither applied nor announced."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from gradlint.core.findings import Finding, Severity
from gradlint.rules import unused_ignore
from gradlint.static.source.discover import FunctionDefinition


def may_share_code(definition: FunctionDefinition, name: str) -> bool:
    """Whether this is the Function of that name, or has a method from outside its own class."""
    methods = (definition.forward, definition.setup_context, definition.backward)
    return definition.name == name or any(m and m.parent is not definition.scope for m in methods)


def is_better(fixed: Finding, before: Iterable[Finding], after: Iterable[Finding]) -> bool:
    """The finding is gone, and only a derivative fault that it was hiding may have appeared."""
    old, new = _tally(before), _tally(after)
    appeared = {code for code, _ in new - old}
    may_appear = set() if fixed.code.startswith("GL1") else {"GL101", "GL102"}
    key = (fixed.code, fixed.subject)
    return new[key] < old[key] and appeared <= may_appear


def _tally(findings: Iterable[Finding]) -> collections.Counter[tuple[str, str]]:
    return collections.Counter(
        (finding.code, finding.subject)
        for finding in findings
        if (finding.severity is not Severity.NOTE or finding.fix)
        and finding.code != unused_ignore.RULE.code
    )
