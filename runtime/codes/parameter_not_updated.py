"""A parameter gets gradients, and nothing updates it.

It sits in a plain list, was left out of the groups, or was replaced after the optimiser was built;
or an update by hand assigns to its loop variable.

One that looks like a fixed backbone gets a note: its values were loaded or, if their source is
unknown, it is nearly the whole model or its larger, first part. So does a network that runs on both
the output and the target, as for a perceptual loss, and one that could still join an optimiser when
the trace ends. A network in eval mode, or one that only an input is optimised through, is not
reported.

Bad:

```python
import torch

body, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
model = torch.nn.Sequential(body, head)
optimiser = torch.optim.SGD(body.parameters(), 0.1)
for _ in range(4):
    optimiser.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimiser.step()
```

Good:

```python
import torch

body, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
model = torch.nn.Sequential(body, head)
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
    "GL604",
    "parameter-not-updated",
    Severity.WARNING,
    __doc__,
    impact="these weights keep their initial values",
    help="give them to the optimiser, or freeze them with `requires_grad_(False)`",
)
