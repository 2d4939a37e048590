"""Backward writes into the gradient that it receives.

autograd may hand the same tensor to other nodes, as it does for both terms of a sum, so their
gradients are silently corrupted. Straight after `sum()` the write raises instead. `contiguous()`,
`to()` and `reshape()` make no copy unless they must, and `out=` and collectives such as
`all_reduce` write too.

Bad:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return grad.contiguous().mul_(2)
```

Good:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import Phase
from gradlint.static.model import FunctionModel
from gradlint.static.values import Sharing

RULE = Rule("GL302", "write-to-incoming-gradient", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    reported = set()
    for path in function.paths:
        for write in path.writes(Phase.BACKWARD):
            gradient = write.target.base
            if gradient not in path.incoming or gradient.born in reported:
                continue
            reported.add(gradient.born)
            may_be_copy = write.target.sharing is Sharing.MAYBE
            yield RULE.finding(
                f"backward writes into the incoming gradient, by {write.described}"
                + ("; the conversion before it need not copy" if may_be_copy else ""),
                subject=function.name,
                location=write.site.location,
                related=write.in_helper,
                evidence={"output": gradient.born.data, "write": write.how},
                impact="other branches that share this gradient are silently corrupted",
                help="compute out of place, or `clone()` the gradient first",
            )
