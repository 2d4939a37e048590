"""Under `vmap`, a Function gives other values or gradients than a loop over the samples.

Checked for a `vmap` method, `generate_vmap_rule` and `register_vmap`, with the batch on different
axes and with inputs that have none. It is an error if the program uses the rule in that way, and
otherwise a warning. A case that the rule refuses with `raise` or `assert` is left alone.

The loop has three samples. A generated rule that torch cannot run, and the program does not use,
gets a note. Not checked: a Function that draws random numbers or has no floating output, and rules
that are composed, such as a `jvp` under `vmap`.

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

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad

    @staticmethod
    def vmap(info, in_dims, x):
        return x.detach() ** 3, in_dims[0]

x = torch.randn(3, 4, requires_grad=True)
(torch.vmap(Cube.apply)(x) + x).sum().backward()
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

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad

    @staticmethod
    def vmap(info, in_dims, x):
        return Cube.apply(x), in_dims[0]

x = torch.randn(3, 4, requires_grad=True)
(torch.vmap(Cube.apply)(x) + x).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL523",
    "incorrect-vmap",
    Severity.ERROR,
    __doc__,
    impact="ensembles, per-sample gradients and Jacobians differ from what a loop would give",
    help="move or expand each input as `in_dims` says, call `apply` again, and return the axis of "
    "each output's batch",
)
