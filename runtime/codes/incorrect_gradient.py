"""A custom backward does not return the derivative of its forward.

The call was replayed on the values and strides that it really had, and its backward was held
against finite differences at two step sizes. The finding names the input, the pattern (a
factor, a sign, swapped or transposed gradients, an ignored incoming gradient) and the worst
element.

"Off by 7% in norm" is about the whole input: the norm of the error, over that of the true or the
claimed gradient, whichever is larger. It is estimated along a few random directions, so it is
rough, and single elements can be much further off.

A deliberate mismatch can be declared with `# gradlint: surrogate`, `scale=` or `rtol=`.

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
        return x * grad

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
    "GL501",
    "incorrect-gradient",
    Severity.ERROR,
    __doc__,
    impact="everything upstream is trained on a wrong gradient, and no error says so",
    help="derive the backward again from the forward",
    causes=("GL1", "GL2"),
)
