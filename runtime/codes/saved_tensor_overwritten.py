"""A tensor was changed after an op saved it for backward.

Autograd notices an ordinary in-place op and raises. A write through `.data` or NumPy goes
unnoticed, and the gradient is silently wrong. Either way the finding is at the line that wrote.

Bad:

```python
import torch

x = torch.randn(3, 4, requires_grad=True)
y = x.tanh()
y.data.clamp_(-0.1, 0.1)
y.sum().backward()
```

Good:

```python
import torch

x = torch.randn(3, 4, requires_grad=True)
y = x.tanh()
y = y.clamp(-0.1, 0.1)
y.sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL507",
    "saved-tensor-overwritten",
    Severity.ERROR,
    __doc__,
    impact="backward raises, or computes the gradient from the changed values",
    help="make the change out of place, on a clone, or after backward",
    blames_line=True,
)
