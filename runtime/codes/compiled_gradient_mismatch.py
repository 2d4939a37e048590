"""Compiled code gives another gradient than the same graph gives eagerly.

Both give the same outputs, so the fault is in the backward that the compiler made: in a backend, a
custom pass or a decomposition. The finding is placed at the line that calls the compiled code.

Bad:

```python
import torch


def hasty(graph, inputs):
    return lambda x: [(x + (x.tanh() - x).detach())]


tanh = torch.compile(lambda x: x.tanh(), backend=hasty)
tanh(torch.randn(4, requires_grad=True)).sum().backward()
```

Good:

```python
import torch

tanh = torch.compile(lambda x: x.tanh(), backend="eager")
tanh(torch.randn(4, requires_grad=True)).sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL525",
    "compiled-gradient-mismatch",
    Severity.ERROR,
    __doc__,
    impact="everything upstream is trained on a wrong gradient, and no error says so",
    help='try `backend="aot_eager"` to see whether the backend is at fault, and report it',
)
