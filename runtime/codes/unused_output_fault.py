"""A backward fails, or goes wrong, when one of the outputs is unused.

Each output is left out in turn, whether or not this run used them all, and the result is
compared with passing zeros. Under `set_materialize_grads(False)` the gradient of an unused
output is None.

Bad:

```python
import torch

class Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x[:, :2].clone(), x[:, 2:].clone()

    @staticmethod
    def backward(ctx, grad_low, grad_high):
        return torch.cat([grad_low, grad_high], 1)

x = torch.randn(3, 4, requires_grad=True)
low, high = Halves.apply(x)
(low * high).sum().backward()
```

Good:

```python
import torch

class Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x[:, :2].clone(), x[:, 2:].clone()

    @staticmethod
    def backward(ctx, grad_low, grad_high):
        return torch.cat([grad_low, grad_high], 1)

x = torch.randn(3, 4, requires_grad=True)
low, high = Halves.apply(x)
(low * high).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL505",
    "unused-output-fault",
    Severity.ERROR,
    __doc__,
    impact="the first model that leaves this output out of its loss crashes, or silently loses"
    " gradient",
    help="treat a None incoming gradient as zeros, for each output",
    causes=("GL4",),
)
