"""A backward is right only for some of the ways in which autograd calls it.

It is tried with a strided and an expanded incoming gradient, with each input frozen in turn,
and twice on one graph. A backward that merely refuses to run twice gets a note.

Bad:

```python
import torch

class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.t().contiguous()

    @staticmethod
    def backward(ctx, grad):
        return grad.view(-1).view(4, 3).t()

x = torch.randn(3, 4, requires_grad=True)
Flip.apply(x).sin().sum().backward()
```

Good:

```python
import torch

class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.t().contiguous()

    @staticmethod
    def backward(ctx, grad):
        return grad.reshape(-1).view(4, 3).t()

x = torch.randn(3, 4, requires_grad=True)
Flip.apply(x).sin().sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL510",
    "latent-fault",
    Severity.WARNING,
    __doc__,
    impact="a change elsewhere in the model makes this backward crash, or silently go wrong",
    help="call `.contiguous()` on the incoming gradient before relying on its layout, test "
    "`ctx.needs_input_grad` at the right index, and leave saved state unchanged",
    causes=("GL1", "GL3"),
)
