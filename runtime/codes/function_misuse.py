"""Autograd raised an error about a custom Function during the forward pass.

The commonest is a Function that returns its input, or a view, whose result is later changed in
place. Others are saving something that is not a tensor, and marking a tensor dirty without
returning it.

Bad:

```python
import torch

class Watch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad

x = torch.randn(3, 4, requires_grad=True)
y = Watch.apply(x.exp())
y += 1
y.sum().backward()
```

Good:

```python
import torch

class Watch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad

x = torch.randn(3, 4, requires_grad=True)
y = Watch.apply(x.exp())
y += 1
y.sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL512",
    "function-misuse",
    Severity.ERROR,
    __doc__,
    impact="the forward pass raises, often far from the Function",
    help="correct what the error names",
    causes=("GL2", "GL3", "GL4"),
)
