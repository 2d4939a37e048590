"""Forward or backward returns a list where autograd needs a tuple.

A list counts as one value that is not a tensor. From backward, that raises. From forward, the
tensors in it silently get no graph, which is a warning.

Bad:

```python
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        return [grad * ctx.gain, None]
```

Good:

```python
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain, None
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.model import FunctionModel, Returned
from gradlint.static.source.module import SyntaxSite
from gradlint.static.values import Items

RULE = Rule("GL407", "list-for-tuple", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    # An op's schema may have lists of tensors.
    if function.definition.is_op:
        return
    paths = function.finished_paths
    for site in _lists([path.gradients for path in paths]):
        yield _report(function, site, "backward", "backward raises", Severity.ERROR)
    outputs = [path.outputs for path in paths if path.gradients and path.gradients.term.sources]
    for site in _lists(outputs):
        impact = "the tensors in it get no graph, and backward never runs"
        yield _report(function, site, "forward", impact, Severity.WARNING)


def _lists(results: list[Returned | None]) -> set[SyntaxSite]:
    return {
        result.site
        for result in results
        if result and result.site and isinstance(result.value, Items) and result.value.is_list
    }


def _report(
    function: FunctionModel, site: SyntaxSite, method: str, impact: str, severity: Severity
) -> Finding:
    return RULE.finding(
        f"{method} returns a list or a generator, not a tuple",
        subject=function.name,
        location=site.location,
        impact=impact,
        help="wrap it in `tuple(...)`",
        severity=severity,
    )
