"""A NaN or Inf reached a gradient.

It is reported once, at the forward line of the op where it was born, with the offending values.
One that a mask removes before it reaches a leaf is not reported, nor is the overflow that a
loss scaler provokes on purpose.

Bad:

```python
import torch

x = torch.tensor([-1.0, 4.0], requires_grad=True)
torch.where(x > 0, x.sqrt(), 0).sum().backward()
```

Good:

```python
import torch

x = torch.tensor([-1.0, 4.0], requires_grad=True)
torch.where(x > 0, torch.where(x > 0, x, 1).sqrt(), 0).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RETURNED = "returned"
"""In the evidence, where the gradient was handed to the caller of `torch.autograd.grad`."""

RULE = RuntimeRule(
    "GL517",
    "non-finite-gradient",
    Severity.ERROR,
    __doc__,
    impact="the next optimiser step writes it into the weights, and the run is lost",
    help="keep the inputs away from the values at which this op or its derivative is not finite",
)
