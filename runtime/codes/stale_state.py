"""A backward reads state that is no longer what its forward saw.

The formula is right, but the gradient that really flowed is not. Typical causes are a tensor
kept as a ctx attribute and changed later, state kept on the class or a module that a second
call overwrites, and random numbers drawn again. A check of the Function alone cannot show any
of these.

Bad:

```python
import torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        Square.x = x
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * Square.x * grad

x = torch.randn(3, 4, requires_grad=True)
(Square.apply(x) + Square.apply(x + 1)).sum().backward()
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
(Square.apply(x) + Square.apply(x + 1)).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL506",
    "stale-state",
    Severity.ERROR,
    __doc__,
    impact="the gradient is computed from the wrong values, although `gradcheck` passes",
    help="keep all that backward needs on ctx, and tensors in `ctx.save_for_backward`",
    causes=("GL2", "GL3"),
)
