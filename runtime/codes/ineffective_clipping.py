"""Gradient clipping has no effect, or the wrong one.

It runs before backward, after the step, on an iterator that is spent, or while the gradients are
still multiplied by a loss scale. A bound of a million or more only measures, and is not reported.

Bad:

```python
import torch

model = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    optimiser.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimiser.step()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
```

Good:

```python
import torch

model = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    optimiser.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimiser.step()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL605",
    "ineffective-clipping",
    Severity.WARNING,
    __doc__,
    impact="updates are not bounded as intended",
    help="clip between backward and the step",
)
