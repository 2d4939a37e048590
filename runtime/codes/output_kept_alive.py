"""A custom Function keeps its own output as a ctx attribute.

The output refers to its node and the node to the output. Reference counting cannot free that
cycle, so the tensor and the graph behind it stay until the garbage collector happens to run.

Bad:

```python
import torch

class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.y = y
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.y

x = torch.randn(3, 4, requires_grad=True)
Exp.apply(x).sum().backward()
```

Good:

```python
import torch

class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]

x = torch.randn(3, 4, requires_grad=True)
Exp.apply(x).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL516",
    "output-kept-alive",
    Severity.WARNING,
    __doc__,
    impact="activations outlive their step, so memory grows until the run may run out of it",
    help="keep it with `ctx.save_for_backward`",
    causes=("GL2",),
)
