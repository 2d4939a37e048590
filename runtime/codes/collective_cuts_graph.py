"""A collective's copies feed the loss, and their gradient does not go back to their ranks.

`all_gather`, `all_to_all` and `reduce_scatter` have no backward. Splicing the local part back in is
enough only if every rank computes the whole loss and, under DDP, multiplies by the world size.
DDP's average is otherwise too small by the world size. That is reported only if nothing in sight
could make up for it: a factor, a hook, a custom Function, or a use of the gradients before the
step. A factor in the learning rate cannot be seen; ignore the rule there.

Under `no_grad` this is a note. Copies that are detached, only logged, kept for a later step or
given a gradient by hand are not reported. The examples need two ranks.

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
