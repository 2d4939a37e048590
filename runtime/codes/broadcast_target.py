"""A prediction of shape `[N, 1]` meets a target of shape `[N]` on the way to the loss.

They broadcast to `[N, N]`, so each prediction is returned towards the mean of all targets. A
pairwise loss is not reported if it sets scores against each other, or masks the square or reduces
it by rows. If the line itself adds the axis, or a kernel or a hinge follows, this is a note.

Bad:

```python
import torch

model = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    optimiser.zero_grad()
    (model(torch.randn(8, 4)) - torch.randn(8)).square().mean().backward()
    optimiser.step()
```

Good:

```python
import torch

model = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    optimiser.zero_grad()
    (model(torch.randn(8, 4)) - torch.randn(8, 1)).square().mean().backward()
    optimiser.step()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL608",
    "broadcast-target",
    Severity.WARNING,
    __doc__,
    impact="the model learns the mean target, and not each sample's",
    help="give both the same shape, as with `squeeze(-1)`",
)
