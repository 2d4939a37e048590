"""A custom Function writes to an input without telling autograd.

Writes are found by comparing values, so those of NumPy and native kernels count too. This is an
error when it corrupted a gradient in this run, and a note when the input gets no gradient, as
for running statistics.

Bad:

```python
import torch

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.data.mul_(2)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad

x = torch.randn(3, 4, requires_grad=True)
Double.apply(x.tanh()).sum().backward()
```

Good:

```python
import torch

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad

x = torch.randn(3, 4, requires_grad=True)
Double.apply(x.tanh()).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL509",
    "input-overwritten",
    Severity.WARNING,
    __doc__,
    impact="any op that saved this tensor computes its gradient from the overwritten values",
    help="work on a clone, or call `ctx.mark_dirty` and return the tensor",
    causes=("GL3",),
)
