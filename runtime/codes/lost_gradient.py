"""Gradients are cleared before any step has read them, or a step finds none.

It must happen in two steps. A gradient that the program computes with, as in sharpness-aware or
adversarial training, is not lost; where hooks, an input or a norm may be the purpose, or most steps
lose nothing, this is a note.

Bad:

```python
import torch

model = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    model(torch.randn(8, 4)).square().mean().backward()
    optimiser.zero_grad()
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
    "GL603",
    "lost-gradient",
    Severity.WARNING,
    __doc__,
    impact="these batches train nothing",
    help="clear the gradients after the step, once for each step",
)
