"""A custom backward returns None for an input that needs a gradient.

The input requires a gradient and the output depends on it. Autograd reads None as zero, without
a word.

Bad:

```python
import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, None

x = torch.randn(3, 4, requires_grad=True)
gain = torch.ones(4, requires_grad=True)
Scale.apply(x, gain).sum().backward()
```

Good:

```python
import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, (grad * x).sum(0)

x = torch.randn(3, 4, requires_grad=True)
gain = torch.ones(4, requires_grad=True)
Scale.apply(x, gain).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL503",
    "missing-gradient",
    Severity.ERROR,
    __doc__,
    impact="whatever computes this input learns nothing from this path",
    help="return its gradient, or detach it where the Function is called",
    causes=("GL1", "GL4"),
)
