"""The derivative of a backward is wrong.

Checked for every call that runs under `create_graph=True`, and with `--order 2` for all custom
Functions that are not `once_differentiable`. The usual cause is a value computed in forward,
which has no graph.

Bad:

```python
import torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(2 * x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (slope,) = ctx.saved_tensors
        return slope * grad

x = torch.randn(3, 4, requires_grad=True)
(slope,) = torch.autograd.grad(Square.apply(x).sum(), x, create_graph=True)
(slope * x).sum().backward()
```

Good:

```python
import torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * x * grad

x = torch.randn(3, 4, requires_grad=True)
(slope,) = torch.autograd.grad(Square.apply(x).sum(), x, create_graph=True)
(slope * x).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL511",
    "incorrect-second-derivative",
    Severity.ERROR,
    __doc__,
    impact="gradient penalties, meta-learning and Hessian products silently lose terms",
    help="in backward, use differentiable torch ops on saved inputs and outputs only",
    causes=("GL1",),
)
