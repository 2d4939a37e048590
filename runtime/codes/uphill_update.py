"""Every update moves the weights along the gradient of an error, so that the error grows.

A hand-written step has lost its minus sign, or a schedule has made the rate negative. Ascent is
left alone where it may be meant: on an objective that is no plain error, on an input or on only
some of the weights, and under `maximize=True`.

Bad:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
for _ in range(4):
    model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    for weight in model.parameters():
        weight.data += 0.1 * weight.grad
```

Good:

```python
import torch
from torch import nn

model = nn.Linear(4, 1)
for _ in range(4):
    model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL636",
    "uphill-update",
    Severity.WARNING,
    __doc__,
    impact="training makes the model worse",
    help="subtract the gradient, or negate the loss if you mean to maximise it",
)
