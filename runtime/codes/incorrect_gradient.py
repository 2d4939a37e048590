"""A custom backward does not return the derivative of its forward.

The call was replayed on the values and strides that it really had, and its backward was held
against finite differences at two step sizes. The finding names the input, the pattern (a
factor, a sign, swapped or transposed gradients, an ignored incoming gradient) and the worst
element.

"Off by 7% in norm" is about the whole input: the norm of the error, over that of the true or the
claimed gradient, whichever is larger. It is estimated along a few random directions, so it is
rough, and single elements can be much further off.

A deliberate mismatch can be declared with `# gradlint: surrogate`, `scale=` or `rtol=`.

A call that communicates is replayed by all its ranks together. Its backward may follow either of
two conventions, which is read from the step's values:

| Convention | A tensor that is the same on all ranks | A gather's backward |
|---|---|---|
| Data-parallel: each rank has its own loss | Every copy counts | Sums over ranks, then slices |
| Tensor-parallel: all have one loss | Counts once, if its gradient is the same too | Only slices |

A weight's gradient may be averaged. Two Functions that contradict each other fail, such as two that
both sum one gradient over the ranks. If every rank computes the same loss, a lone gather passes
whether it slices or sums, because the right choice depends on later averaging.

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
