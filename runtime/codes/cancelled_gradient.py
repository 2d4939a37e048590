"""A parameter's gradient is only rounding noise, because its effect cancels in forward.

Its value is broadcast over an axis that a later softmax or normalisation is blind to. An adaptive
optimiser turns the noise into steps of full size. The bias of a layer before a normalisation does
no harm, and is not reported.

Bad:

```python
import torch
from torch import nn

keys, query = nn.Linear(4, 1), nn.Linear(4, 1)
for _ in range(2):
    scores = keys(torch.randn(8, 5, 4)) + query(torch.randn(8, 1, 4))
    (scores.softmax(1) * torch.randn(8, 5, 1)).sum().backward()
```

Good:

```python
import torch
from torch import nn

keys, query = nn.Linear(4, 1), nn.Linear(4, 1)
for _ in range(2):
    scores = keys(torch.randn(8, 5, 4)) + query(torch.randn(8, 1, 4))
    (scores.tanh().softmax(1) * torch.randn(8, 5, 1)).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL637",
    "cancelled-gradient",
    Severity.WARNING,
    __doc__,
    impact="these parameters have no effect on the loss, and learn nothing",
    help="apply it after the normalisation, or put a nonlinearity in between",
)
