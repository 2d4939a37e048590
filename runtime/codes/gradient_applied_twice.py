"""A step applies a gradient that an earlier step already applied.

Backward adds to `.grad`, so one that is never cleared, or is cleared on one branch only, sums
all the steps so far. It is a note if the program ends by itself within three steps, and nothing
if the program has changed the gradient by hand.

Bad:

```python
import torch

model = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    model(torch.randn(8, 4)).square().mean().backward()
    optimiser.step()
```

Good:

```python
import torch

model = torch.nn.Linear(4, 1)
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
    "GL601",
    "gradient-applied-twice",
    Severity.WARNING,
    __doc__,
    impact="old gradients pile up, and every update repeats the earlier ones",
    help="call `zero_grad` once after every step, on every branch",
)
