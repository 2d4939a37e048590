"""A Function is called with an input outside the domain that is declared for it.

Its backward is only claimed to be right inside that domain, so the call is not verified. Also
reported: a domain that is declared for a name which is no input of the Function.

Bad:

```python
import torch

class Spread(torch.autograd.Function):  # gradlint: domain[adj]=symmetric
    @staticmethod
    def forward(ctx, adj, x):
        ctx.save_for_backward(adj)
        return adj @ x

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.saved_tensors[0] @ grad

adj, x = torch.rand(4, 4), torch.randn(4, 3, requires_grad=True)
Spread.apply(adj, x).sum().backward()
```

Good:

```python
import torch

class Spread(torch.autograd.Function):  # gradlint: domain[adj]=symmetric
    @staticmethod
    def forward(ctx, adj, x):
        ctx.save_for_backward(adj)
        return adj @ x

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.saved_tensors[0] @ grad

adj, x = torch.rand(4, 4), torch.randn(4, 3, requires_grad=True)
Spread.apply(adj + adj.T, x).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL529",
    "domain-not-met",
    Severity.WARNING,
    __doc__,
    impact="nothing vouches for the gradient outside the declared domain",
    help="bring the input into its domain before the call, or correct the declaration",
    blames_line=True,
)
