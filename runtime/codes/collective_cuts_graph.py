"""A collective's copies feed the loss, and their gradient does not go back to their ranks.

`all_gather`, `all_to_all` and `reduce_scatter` have no backward. Splicing the local part back in is
enough only if every rank computes the whole loss and, under DDP, multiplies by the world size.
Copies that are detached or only logged are not reported. The examples need two ranks.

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
    parts = [torch.empty_like(z) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, z)
    loss = (z @ torch.cat(parts).T).logsumexp(1).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
```

Good:

```python
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_gather

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    z = model(torch.randn(8, 4))
    loss = (z @ torch.cat(all_gather(z)).T).logsumexp(1).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL613",
    "collective-cuts-graph",
    Severity.WARNING,
    __doc__,
    impact="the gradient is not that of the same batch in one process",
    help="use the differentiable collective of `torch.distributed.nn.functional`",
)
