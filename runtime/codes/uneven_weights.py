"""Samples weigh differently in an update, through a slip in the arithmetic of accumulation.

A sample's weight is the gradient that reaches the loss's reduction, divided by the count that it
averaged over. These patterns are reported: a mean of means over unequal counts; a division by the
position in the window or by the number of steps; a division that only some micro-batches get, or
that each gets twice; and a test of the remainder that steps on all batches but the intended one. A
short last batch is not, nor is any other weighting.

Bad:

```python
import torch
from torch import nn

model = nn.Linear(4, 3)
optimiser = torch.optim.SGD(model.parameters(), 0.1)
labels = torch.tensor([[0, 1, 2, 1], [2, -100, -100, -100]])
for _ in range(3):
    optimiser.zero_grad()
    for part in labels:
        logits = model(torch.randn(4, 4))
        loss = nn.functional.cross_entropy(logits, part) / len(labels)
        loss.backward()
    optimiser.step()
```

Good:

```python
import torch
from torch import nn

model = nn.Linear(4, 3)
optimiser = torch.optim.SGD(model.parameters(), 0.1)
labels = torch.tensor([[0, 1, 2, 1], [2, -100, -100, -100]])
for _ in range(3):
    optimiser.zero_grad()
    for part in labels:
        logits = model(torch.randn(4, 4))
        loss = nn.functional.cross_entropy(logits, part, reduction="sum") / (labels >= 0).sum()
        loss.backward()
    optimiser.step()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL632",
    "uneven-weights",
    Severity.WARNING,
    __doc__,
    impact="the update is not the one that a single large batch would give",
    help="sum the losses, and divide by the count of the whole window",
)
