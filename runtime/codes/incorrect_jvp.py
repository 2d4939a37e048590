"""A Function's `jvp` rule is not the derivative of its forward.

Checked for each subset of the inputs that may have a tangent. Where backward is a surrogate, the
rule may agree with that instead. It is an error if the program uses the rule in that way, and
otherwise a warning. A case that the rule refuses with `raise` or `assert` is left alone.

Bad:

```python
import torch

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad

    @staticmethod
    def jvp(ctx, tangent):
        return 3 * ctx.saved_tensors[0] ** 2

x = torch.randn(3, 4, requires_grad=True)
y, slope = torch.func.jvp(Cube.apply, (x,), (torch.randn(3, 4),))
(y + slope).sum().backward()
```

Good:

```python
import torch

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad

    @staticmethod
    def jvp(ctx, tangent):
        return 3 * ctx.saved_tensors[0] ** 2 * tangent

x = torch.randn(3, 4, requires_grad=True)
y, slope = torch.func.jvp(Cube.apply, (x,), (torch.randn(3, 4),))
(y + slope).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL522",
    "incorrect-jvp",
    Severity.ERROR,
    __doc__,
    impact="forward-mode derivatives, as of `torch.func.jvp`, `jacfwd` and `hessian`, are wrong",
    help="return the sum, over the inputs that have a tangent, of the slope times that tangent",
    causes=("GL110",),
)
