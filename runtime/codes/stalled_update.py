"""An optimiser steps with a gradient, and the weights stay where they were.

The learning rate is stuck at zero, the updates round away in a 16-bit weight, the step writes
nothing, or the program puts the old values back. A warm-up from zero and a group that is frozen by
a rate of zero are not reported. Where only a few weights round away, such as the gains of norms,
this is a note.

Bad:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
optimiser = torch.optim.SGD(model.parameters(), 1 // 10)
for _ in range(4):
    optimiser.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimiser.step()
```

Good:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
optimiser = torch.optim.SGD(model.parameters(), 1 / 10)
for _ in range(4):
    optimiser.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimiser.step()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL633",
    "stalled-update",
    Severity.WARNING,
    __doc__,
    impact="these weights do not train",
    help="check the learning rate and its schedule",
)
