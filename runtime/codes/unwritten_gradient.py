"""A backward leaves elements of a gradient unwritten.

They hold whatever was in that memory: often zeros or an earlier gradient, so that nothing looks
wrong. The usual cause is a kernel that skips its last partial block, or masked rows, in a tensor
from `empty_like`.

Bad:

```python
import torch

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        result = torch.empty_like(grad)
        for start in range(0, len(grad) - 3, 4):
            result[start : start + 4] = 2 * grad[start : start + 4]
        return result

x = torch.randn(6, 4, requires_grad=True)
Double.apply(x).sum().backward()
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
        result = torch.empty_like(grad)
        for start in range(0, len(grad), 4):
            result[start : start + 4] = 2 * grad[start : start + 4]
        return result

x = torch.randn(6, 4, requires_grad=True)
Double.apply(x).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL521",
    "unwritten-gradient",
    Severity.ERROR,
    __doc__,
    impact="leftover memory is applied as a gradient, and differs from run to run",
    help="write every element, the last partial block included, or allocate with `zeros_like`",
)
