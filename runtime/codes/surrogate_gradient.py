"""A backward is not the derivative, in a way that is usually deliberate.

gradlint recognises these by their numbers, and judges each input by itself. A shape excuses only
what it explains. A gap is *diffuse* if it is spread over all the elements.

| Forward is | Excused | Still fails |
|---|---|---|
| A step function or quantiser | A masked, smoothed or damped gradient | A wrong sign or mask |
| A clamp | Gradient where it saturates | The wrong sign; a fused op without its mask |
| An identity | Scaling, reversing, clipping or adding | Exchanged or reordered gradients |
| Unguarded, while backward has an epsilon | The gap that goes with the epsilon | Any other |
| Approximated | A diffuse gap under 0.1%; a five-digit constant | A factor of 1.0001 |
| A solver | A gap that its convergence explains | A factor of 1.05; a small lost term |
| A sampler | A backward that is right on average | A bias, as from a lost dropout mask |
| One of a chain | Gradients that are exact together | A link that is also used elsewhere |

A backward that is right only within a domain, a tangent space or a factor's free rotation gets this
note where that could not be measured finely enough to verify it.

These fail until they are declared: guided backpropagation, a pass-through over a fixed mask, a
clamp in the backward alone, and ignoring the gradient of an output that is not marked
non-differentiable. Declaring `# gradlint: surrogate`, `scale=` or `rtol=` removes the note.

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
