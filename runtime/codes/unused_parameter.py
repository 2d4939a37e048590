"""A trainable parameter took no part in any loss.

Its model was trained, but this part never ran or its result was not used, as for a spare head.
The finding is at the line that made the parameter.

Bad:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
model.spare = nn.Parameter(torch.ones(1))
model(torch.randn(2, 4)).sum().backward()
```

Good:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
model(torch.randn(2, 4)).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL520",
    "unused-parameter",
    Severity.NOTE,
    __doc__,
    impact="it stays at its initial value",
    help="use it, remove it, or freeze it with `requires_grad_(False)`",
)
