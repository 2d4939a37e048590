"""A Function whose second derivative is wrong is used in a file that takes second derivatives.

Backward computes with an intermediate of forward, which has no graph, and the same file passes
`create_graph=True`. The terms that pass through that intermediate are silently lost. GL107 reports
such Functions wherever they are.

Bad:

```python
class Sin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (slope,) = ctx.saved_tensors
        return grad * slope


def run(x):
    return torch.autograd.grad(Sin.apply(x).sum(), x, create_graph=True)
```

Good:

```python
class Sin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.cos()


def run(x):
    return torch.autograd.grad(Sin.apply(x).sum(), x, create_graph=True)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.rules.wrong_second_derivative import is_differentiated_twice, report
from gradlint.static.model import FunctionModel

RULE = Rule("GL108", "differentiated-twice", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    if is_differentiated_twice(function):
        yield from report(RULE, function)
