"""One of PyTorch's own backwards is wrong for these arguments.

The fault is PyTorch's, and the finding names its version. It is placed at your line because
that is where it can be avoided. Ops that differ from finite differences by design are not
reported.

Bad:

```python
import torch

mean = torch.zeros(4, requires_grad=True)
torch.normal(mean, 1.0).square().sum().backward()
```

Good:

```python
import torch

mean = torch.zeros(4, requires_grad=True)
(mean + torch.randn(4)).square().sum().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL502",
    "incorrect-builtin-gradient",
    Severity.ERROR,
    __doc__,
    impact="everything upstream is trained on a wrong gradient, and no error says so",
    help="use another op or other arguments, and report it to PyTorch",
)
