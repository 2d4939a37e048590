"""An attribute of ctx is assigned that belongs to autograd.

`saved_tensors`, `metadata`, `requires_grad` and `next_functions` are read-only, and assigning one
raises.

Bad:

```python
class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.metadata = x.shape
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.metadata)
```

Good:

```python
class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import AttributeSet
from gradlint.static.model import FunctionModel, Path
from gradlint.static.values import Context

RULE = Rule("GL212", "reserved-ctx-attribute", Severity.ERROR, __doc__)

_READ_ONLY = ("saved_tensors", "metadata", "requires_grad", "next_functions")


def check(function: FunctionModel) -> Iterator[Finding]:
    for store, _, severity in function.faults(_reserved_stores):
        yield RULE.finding(
            f"`ctx.{store.name}` is read-only",
            subject=function.name,
            location=store.site.location,
            evidence={"attribute": store.name},
            impact=f"{store.phase.value} raises AttributeError",
            help="pick another name; for tensors, use `ctx.save_for_backward`",
            severity=severity,
        )


def _reserved_stores(path: Path) -> list[AttributeSet]:
    stores = path.all(AttributeSet)
    return [each for each in stores if isinstance(each.owner, Context) and each.name in _READ_ONLY]
