"""A domain is declared for a name that is no input of forward.

The declaration has no effect. An input goes by the name of forward's parameter, or by its position
among the arguments, from 0.

Bad:

```python
class Root(torch.autograd.Function):  # gradlint: domain[X]=positive
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, grad):
        return grad / (2 * ctx.saved_tensors[0].sqrt())
```

Good:

```python
class Root(torch.autograd.Function):  # gradlint: domain[x]=positive
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, grad):
        return grad / (2 * ctx.saved_tensors[0].sqrt())
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.core.names import did_you_mean
from gradlint.static.model import FunctionModel
from gradlint.static.source.discover import name_site

RULE = Rule("GL004", "unknown-domain-input", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    names = [each.name for each in function.inputs]
    if not names or function.has_star_inputs:
        return
    for name, _ in function.intent.domains:
        if name not in (*names, *map(str, range(len(names)))):
            hint = did_you_mean(name, names, cutoff=0)
            yield RULE.finding(
                f"a domain is declared for `{name}`, which is no input of forward{hint}",
                subject=function.name,
                location=name_site(function.definition.scope).location,
                evidence={"input": name},
                help="name a parameter of forward, or give the argument's position, from 0",
            )
