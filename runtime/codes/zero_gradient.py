"""A gradient is exactly zero in every step, by an op that no update will change.

The causes are two factors that both start at zero, a softmax or normalisation over one element, a
layer whose units are all dead, and float16 underflow. A branch behind a single zero-initialised
layer is only waiting, and an idle expert has no such op, so neither is reported.

Bad:

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Softmax(1))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    optimiser.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimiser.step()
```

Good:

```python
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Softmax(1))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    optimiser.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimiser.step()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL606",
    "zero-gradient",
    Severity.WARNING,
    __doc__,
    impact="these weights never learn",
    help="change the op that is named",
)
