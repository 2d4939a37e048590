"""A backward is not the derivative, in a way that is usually deliberate.

These shapes are recognised: a step function or quantiser, a clamp with a pass-through or smooth
backward, an identity forward, an epsilon guard in the backward alone, a backward that is right for
the moves that keep its input symmetric or normalised, a gradient in the tangent space of a rotation
or pose, a solver that stops early, a sampler that is right on average, and a link of a chain that
is exact as a whole. A shape excuses only what it explains: an estimator must still point uphill,
and every other input needs its true gradient.
Declaring `# gradlint: surrogate`, `scale=` or `rtol=` removes the note.

Bad:

```python
import torch

class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad

x = torch.randn(3, 4, requires_grad=True)
Round.apply(x).sum().backward()
```

Good:

```python
import torch

class Round(torch.autograd.Function):  # gradlint: surrogate
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad

x = torch.randn(3, 4, requires_grad=True)
Round.apply(x).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL514",
    "surrogate-gradient",
    Severity.NOTE,
    __doc__,
    impact="training follows this gradient and not the loss's own",
    help="if that is intended, declare `# gradlint: surrogate` on the class",
)

KINDS = {
    "identity": "forward is the identity, and backward alters the gradient",
    "step": "forward is a step function or quantiser",
    "clamp": "backward passes gradient where forward's clamp is flat",
    "epsilon": "backward guards with an epsilon that forward lacks",
    "constrained": "backward is right only while that input stays symmetric or normalised",
    "tangent": "backward is exact in the tangent space of a rotation or pose",
    "factor": "backward is right for a loss that ignores the factor's free rotation or phase",
    "solver": "backward is only as exact as the solver has converged",
    "approximate": "backward is a close approximation",
    "unbiased": "backward is right on average over forward's random draws",
    "chain": "it is exact only together with the Functions next to it",
}
