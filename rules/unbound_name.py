"""Backward uses a name that is not defined there.

Typically it is one of forward's inputs or locals, which was never saved, or `self` in a static
method. Backward raises NameError. This is an error if it is so on every path, and a warning if a
plain option leads to a path on which it is. No decorator can bind a local, so none hides this.

Bad:

```python
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, base):
        return base * base

    @staticmethod
    def backward(ctx, grad):
        return 2 * base * grad
```

Good:

```python
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, base):
        ctx.save_for_backward(base)
        return base * base

    @staticmethod
    def backward(ctx, grad):
        (base,) = ctx.saved_tensors
        return 2 * base * grad
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.events import (
    Phase,
    UnboundName,
)
from gradlint.static.model import FunctionModel, Path

RULE = Rule("GL205", "unbound-name", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    function, reported = function.undecorated or function, set()
    for use, _, severity in function.faults(_own_unbound_names):
        if use.name in reported:
            continue
        reported.add(use.name)
        inputs = [each for each in function.inputs if each.name == use.name]
        problem = "was never saved" if inputs else "is not defined there"
        yield RULE.finding(
            f"backward reads `{use.name}`, which {problem}"
            + (" on some path" if severity is Severity.WARNING else ""),
            subject=function.name,
            location=use.site.location,
            related=[Related(each.site.location, "an input of forward") for each in inputs],
            evidence={"name": use.name},
            impact="backward raises NameError",
            help="define it on every path, or hand it over from forward through ctx",
            severity=severity,
        )


def _own_unbound_names(path: Path) -> list[UnboundName]:
    return [use for use in path.all(UnboundName, Phase.BACKWARD) if use.site == use.origin]
