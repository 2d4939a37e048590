"""A value that is None is computed with.

Typically it is the gradient of an optional input, or one that `needs_input_grad` skipped, and a
later line casts or reshapes it regardless. This is an error if it is so on every path, and a
warning if one plain option or one frozen input leads there.

Bad:

```python
class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.has_bias = bias is not None
        return x + 1 if bias is None else x + bias

    @staticmethod
    def backward(ctx, grad):
        grad_bias = grad if ctx.has_bias else None
        return grad, grad_bias.clone()
```

Good:

```python
class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.has_bias = bias is not None
        return x + 1 if bias is None else x + bias

    @staticmethod
    def backward(ctx, grad):
        grad_bias = grad.clone() if ctx.has_bias else None
        return grad, grad_bias
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import NoneUse, Phase
from gradlint.static.model import FunctionModel, Path

RULE = Rule("GL209", "none-used", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    uses = [(path, use) for path in function.paths for use in _first_use(path)]
    is_certain = len(uses) == len(function.paths) and function.is_exhaustive
    faults = {
        use.site: Severity.ERROR if is_certain else Severity.WARNING
        for path, use in uses
        if is_certain or function.is_likely(path)
    }
    for site, severity in faults.items():
        yield RULE.finding(
            "a value used here is None" + (" on some path" if severity is Severity.WARNING else ""),
            subject=function.name,
            location=site.location,
            impact="this line raises",
            help="test for None first, and pass it on as it is",
            severity=severity,
        )


def _first_use(path: Path) -> list[NoneUse]:
    uses = [use for use in path.all(NoneUse, Phase.BACKWARD) if use.value.born.op != "grad"]
    # An input that is None needs no gradient, and unknown code may have filled in ctx.
    if not uses or path.ctx_escapes:
        return []
    contradicts = any(path.is_none(v) and path.needs_grad(i) for i, v in enumerate(path.inputs))
    return [] if contradicts else [use for use in uses[:1] if use.site == use.origin]
