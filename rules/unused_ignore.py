"""An `ignore` comment silences nothing.

It would hide the next real finding on that line. Codes that `check` did not look for are left
alone: those of `trace`, and rules that are switched off.

Bad:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad  # gradlint: ignore[GL101]
```

Good:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule, all_rules, selects
from gradlint.config.intent import Comments
from gradlint.core.findings import Finding, Location, Severity

RULE = Rule("GL003", "unused-ignore", Severity.WARNING, __doc__)


def report(path: str, comments: Comments, checked: set[str]) -> Iterator[Finding]:
    # Whether a comment silences a finding about comments is known only after this rule has run.
    judged = {code for code in checked if not code.startswith("GL0")}
    for each in comments.directives:
        unused = []
        for selector in () if each.problem else each.selectors:
            rules = [rule for rule in all_rules().values() if selects(selector, rule)]
            codes = {rule.code for rule in rules if len(rules) == 1 or not rule.opt_in}
            if codes and codes <= judged and not codes & each.used:
                unused.append(selector)
        if unused:
            yield RULE.finding(
                f"nothing here is reported as {', '.join(unused)}, so this `ignore` is unused",
                subject="",
                location=Location(path, each.line, each.column, each.line, each.end_column),
                help="remove it",
            )
