"""A collective overwrites a value in the graph, and backward treats it as the identity.

The gradient of an `all_reduce` is the sum of all ranks' gradients, and that of a `broadcast` is the
sender's. It is not reported where the identity is right, as when tensor-parallel ranks go on to
compute the same loss. The examples need two ranks.

Bad:

```python
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    z = model(torch.randn(8, 4))
    total = z.sum(0)
    dist.all_reduce(total)
    loss = (z - total / 16).square().mul(torch.rand(8, 1)).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
```

Good:

```python
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_reduce

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    z = model(torch.randn(8, 4))
    total = all_reduce(z.sum(0))
    loss = (z - total / 16).square().mul(torch.rand(8, 1)).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL614",
    "unreduced-gradient",
    Severity.WARNING,
    __doc__,
    impact="the gradient is not that of the same batch in one process",
    help="use the differentiable collective of `torch.distributed.nn.functional`",
)
