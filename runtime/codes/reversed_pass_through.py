"""A straight-through estimator has a negative slope, though its value rises with its input.

The input cancels against its own detached copy, with the signs the wrong way round. A gradient
reversal, whose value is the input itself, is not reported.

Bad:

```python
import torch
from torch import nn

x = nn.Linear(4, 8)(torch.randn(8, 4))
(x.round().detach() + (x.detach() - x)).square().mean().backward()
```

Good:

```python
import torch
from torch import nn

x = nn.Linear(4, 8)(torch.randn(8, 4))
(x.round().detach() + (x - x.detach())).square().mean().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL631",
    "reversed-pass-through",
    Severity.WARNING,
    __doc__,
    impact="the layers below are trained uphill",
    help="write it as `x + (f(x) - x).detach()`",
)
