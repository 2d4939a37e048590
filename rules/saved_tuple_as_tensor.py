"""Backward treats `ctx.saved_tensors` as a tensor.

It is a tuple, even when one tensor was saved. The usual cause is a lost comma in `x, =
ctx.saved_tensors`.

Bad:

```python
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors
        return 2 * grad * x
```

Good:

```python
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * grad * x
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import SavedTupleUse
from gradlint.static.model import FunctionModel

RULE = Rule("GL210", "saved-tuple-as-tensor", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for use, _, severity in function.faults(lambda path: path.all(SavedTupleUse)[:1]):
        yield RULE.finding(
            "the tuple `ctx.saved_tensors` is used as a tensor",
            subject=function.name,
            location=use.site.location,
            impact="backward raises",
            help="unpack it, as in `(x,) = ctx.saved_tensors`",
            severity=severity,
        )
