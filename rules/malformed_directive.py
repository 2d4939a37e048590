"""A `# gradlint:` comment cannot be understood.

The comment has no effect, so what it was meant to declare or silence is not. The forms are
`ignore[CODE, ...]`, `surrogate`, `scale=NUMBER`, `rtol=NUMBER`, `domain[INPUT]=DOMAIN` and
`no-replay`. Several may share a comment, and any text after them is yours. All but `ignore` belong
on the `class` line, or for a `torch.library` op on a `def` line.

Bad:

```python
class Round(torch.autograd.Function):  # gradlint: surogate
    ...
```

Good:

```python
class Round(torch.autograd.Function):  # gradlint: surrogate
    ...
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.config.intent import Comments
from gradlint.core.findings import Finding, Location, Severity

RULE = Rule("GL002", "malformed-directive", Severity.WARNING, __doc__)


def report(path: str, comments: Comments) -> Iterator[Finding]:
    for each in comments.directives:
        if each.problem:
            yield RULE.finding(
                f"this comment has no effect: {each.problem}",
                subject="",
                location=Location(path, each.line, each.column, each.line, each.end_column),
                help="`gradlint rule GL002` lists the forms",
            )
