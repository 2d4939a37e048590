"""A parameter shapes the loss, but no gradient reaches it.

The finding is at the line that cut the graph: `detach`, `item`, `numpy`, `.data`, a rewrap,
`no_grad`, `sample`, a reentrant checkpoint, or an op without a derivative. All traced steps are
judged together.

If the program has optimisers, only the parameters that they hold count, so teachers and target
networks are left alone; under `no_grad`, only those ever count. Nor does a parameter count that
the program updates by hand, as a running average. It is a note when a program without optimisers
detaches a copy of a trained model, or a model in eval mode.

Training may be staged: the cut lies under a condition, or the parameter's optimiser has had no turn
yet. The trace then goes on, and the finding is a note unless the program reaches its own end.

A number that leaves torch by `item` or `numpy` is followed through your own files, to tell logging
from computing. Not seen: a penalty built from `.grad` or `state_dict()`, and a `deepcopy` in
forward.

Bad:

```python
import torch
from torch import nn

encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
head(encoder(torch.randn(2, 4)).detach()).sum().backward()
```

Good:

```python
import torch
from torch import nn

encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
head(encoder(torch.randn(2, 4))).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL518",
    "parameter-without-gradient",
    Severity.WARNING,
    __doc__,
    impact="these parameters never train, though the loss may fall as the others do",
    help="keep the computation in the graph",
)
