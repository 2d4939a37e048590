"""Copies of a parameter get different gradients on different ranks, and drift apart.

The copies start equal, get gradients that differ by more than 2%, and never become equal again.
Each rank records checksums at its first six optimiser steps. They are compared after the run, so no
collective is added to the program's. If your weights are averaged less often, give more `--steps`.

| `cause` in the evidence | What happened |
|---|---|
| `bypass` | The forward went through `.module`, past DDP |
| `no_sync` | The last forward before the step ran under `no_sync` |
| `second_pass` | A second backward followed one forward; DDP averages only the first |
| `unsummed` | The parameter is outside DDP, and nothing sums its gradient |
| `unknown` | DDP averaged the gradients, and they differ all the same |

Shards can start equal too, so a parameter outside DDP counts only if all of these hold:

- The ranks train one model: they sum some gradients, or exchange activations in a collective.
- If other weights differ between the ranks from the start, this one is random and yet equal, a
  scalar, a gain that several heads share, or part of a normalisation outside the sharded layers.
  If none differ, the program is plainly data-parallel.
- It is not ignored by DDP, or marked as local in Megatron's or fairseq's way. An expert is a note.

A layer that each rank keeps for itself, but builds from the same seed, looks just like this. Seed
it by rank, or give it an optimiser of its own and ignore the rule on that step's line. The examples
need two ranks.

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
