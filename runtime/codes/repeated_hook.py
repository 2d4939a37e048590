"""A hook is added to a parameter or a module at every step, and never removed.

All the copies run in each backward, so a hook that scales or shifts the gradient does so once more
at each step, and any hook makes the steps ever slower.

Bad:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
for _ in range(3):
    model.weight.register_hook(lambda gradient: gradient / 2)
    model(torch.randn(8, 4)).sum().backward()
```

Good:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
model.weight.register_hook(lambda gradient: gradient / 2)
for _ in range(3):
    model(torch.randn(8, 4)).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL634",
    "repeated-hook",
    Severity.WARNING,
    __doc__,
    impact="what the hook does to the gradient compounds from step to step",
    help="register it once, before the loop, or call `remove` on its handle",
)
