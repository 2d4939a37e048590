"""The backward pass raised an exception.

The finding is placed at the cause: inside the custom backward that is missing or failed, or at
the forward line whose op has no derivative or whose graph was already freed.

Bad:

```python
import torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * x * grad

x = torch.randn(3, 4, requires_grad=True)
Square.apply(x).sum().backward()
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
Square.apply(x).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL504",
    "backward-raises",
    Severity.ERROR,
    __doc__,
    impact="training stops at the first backward that gets here",
    help="fix the error in backward",
    causes=("GL2", "GL4", "GL3"),
)
