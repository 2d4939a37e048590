"""A parameter gets only a part of its gradient.

A feature on its way to the prediction leaves the graph and comes back as a constant: through NumPy,
`item`, `.data`, `torch.tensor`, a `sample` where `rsample` exists, a frozen module under `no_grad`,
or a reentrant checkpoint that returns a list. Where the ops in between can be replayed, the lost
part is measured, and under 3% it is not reported.

Nor is any `detach`, or a cut of a target, a baseline, a mask, a maximum, a running statistic, a
recurrent state, a pass-through, or a sample whose log-probability is weighted by a reward.
`trace --verbose` lists those.

Bad:

```python
import torch
from torch import nn

first, frozen, last = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)
hidden = first(torch.randn(8, 4))
with torch.no_grad():
    branch = frozen(hidden)
last(hidden + branch).sum().backward()
```

Good:

```python
import torch
from torch import nn

first, frozen, last = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)
hidden = first(torch.randn(8, 4))
last(hidden + frozen(hidden)).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL630",
    "partial-gradient",
    Severity.WARNING,
    __doc__,
    impact="the layers below train on a gradient that is not that of the loss",
    help="keep the computation in the graph, or say that the cut is meant with `detach`",
)
