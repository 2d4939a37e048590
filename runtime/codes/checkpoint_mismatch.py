"""A checkpoint recomputes something other than its forward computed.

Backward then differentiates a computation that the loss never saw. The causes are a random
state that is not preserved, and a closure, loop variable or module state that changed in
between.

Bad:

```python
import torch
from torch.utils.checkpoint import checkpoint

x = torch.randn(3, 4, requires_grad=True)
drop = torch.nn.Dropout()
checkpoint(drop, x, use_reentrant=False, preserve_rng_state=False).sum().backward()
```

Good:

```python
import torch
from torch.utils.checkpoint import checkpoint

x = torch.randn(3, 4, requires_grad=True)
drop = torch.nn.Dropout()
checkpoint(drop, x, use_reentrant=False).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL513",
    "checkpoint-mismatch",
    Severity.ERROR,
    __doc__,
    impact="every weight in and before the checkpoint is trained on a wrong gradient",
    help="leave `preserve_rng_state` on, and pass whatever changes between calls as an argument",
    blames_line=True,
)
