"""Copies of a parameter get different gradients on different ranks, and drift apart.

The usual causes are a forward that bypasses DDP, a last micro-batch under `no_sync`, and a
replicated weight whose gradient nobody sums. Shards, experts, pipeline stages and weights that are
averaged later are not reported. The examples need two ranks.

Bad:

```python
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    loss = model.module(torch.randn(8, 4)).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
```

Good:

```python
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    loss = model(torch.randn(8, 4)).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL612",
    "diverging-replicas",
    Severity.WARNING,
    __doc__,
    impact="each rank trains a model of its own, and a checkpoint keeps only one of them",
    help="average the gradients over the ranks before the step",
)
