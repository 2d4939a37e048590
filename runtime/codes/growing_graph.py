"""Backward reaches further back at every step.

State that is carried from step to step and never detached keeps the whole history in the graph.
`retain_graph=True` silences the error that would have said so. Without an optimiser it is a note.

Bad:

```python
import torch

bias, state = torch.nn.Parameter(torch.ones(4)), torch.zeros(4)
optimiser = torch.optim.SGD([bias], 0.1)
for _ in range(4):
    optimiser.zero_grad()
    state = (state + bias).tanh()
    state.sum().backward(retain_graph=True)
    optimiser.step()
```

Good:

```python
import torch

bias, state = torch.nn.Parameter(torch.ones(4)), torch.zeros(4)
optimiser = torch.optim.SGD([bias], 0.1)
for _ in range(4):
    optimiser.zero_grad()
    state = (state.detach() + bias).tanh()
    state.sum().backward()
    optimiser.step()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL607",
    "growing-graph",
    Severity.WARNING,
    __doc__,
    impact="time and memory grow with every step, and old steps are trained again",
    help="detach the carried state, and drop `retain_graph=True`",
)
