"""A backward or a hook writes into the gradient that it was given.

Autograd hands the same tensor to several nodes, as to both sides of an addition, so the write
reaches branches that have nothing to do with the writer.

A hook gets a warning if the gradient really was shared, or if the write is only a step towards
something that it logs or stores, as in `history.append(grad.abs_().mean())`. A deliberate edit,
such as clipping, masking, scaling or noise, is a note. A write that changes no value is
not reported.

Bad:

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
        return grad.mul_(2 * x)

x = torch.randn(3, 4, requires_grad=True)
Square.apply(x).sin().sum().backward()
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
Square.apply(x).sin().sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL508",
    "gradient-overwritten",
    Severity.WARNING,
    __doc__,
    impact="whatever else reads this gradient is silently corrupted",
    help="compute the result out of place, or clone the gradient first",
    causes=("GL3",),
)
