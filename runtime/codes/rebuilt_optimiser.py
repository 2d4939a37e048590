"""A new optimiser is built for every step, so its momentum and moments are always lost.

Adam's first step is the learning rate times the sign of the gradient, whatever its size, and so is
every step of such a run. Not reported: an optimiser without state, one that takes several steps, as
for each task or client, and weights that are reset between the steps.

Bad:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
for step in range(4):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1 / (1 + step))
    optimiser.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimiser.step()
```

Good:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
optimiser = torch.optim.Adam(model.parameters())
for step in range(4):
    optimiser.param_groups[0]["lr"] = 0.1 / (1 + step)
    optimiser.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimiser.step()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL639",
    "rebuilt-optimiser",
    Severity.WARNING,
    __doc__,
    impact="every step is a first step, without momentum or adaptive rates",
    help="build the optimiser once, and change its rate in `param_groups` or with a scheduler",
)
