"""A `GradScaler`'s factor is never undone, or the scaler skips every step.

The first happens when the optimiser is stepped directly. The second happens when an overflowed
gradient is not cleared, so that each later one is added to an Inf. The few skipped steps in which a
scaler finds its scale are not reported.

Bad:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
optimiser, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", 256.0)
for _ in range(3):
    optimiser.zero_grad()
    scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
    optimiser.step()
```

Good:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
optimiser, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", 256.0)
for _ in range(3):
    optimiser.zero_grad()
    scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
    scaler.step(optimiser)
    scaler.update()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL635",
    "loss-scale-misuse",
    Severity.WARNING,
    __doc__,
    impact="the steps are far too large, or do not happen",
    help="call `scaler.step(optimizer)` and then `scaler.update()`",
)
