"""A position's output depends on a later position's input.

Checked only under `--expect-causal AXIS`; the examples need `--expect-causal 2`. The usual causes
are a mask that is missing, shifted or of the wrong type, padding on both sides of a convolution,
and a statistic that is taken over time.

It is measured as GL610 is, in at most 8 backward passes. So beyond 9 positions only 8 of their
boundaries are tested, and a leak that crosses none of those is missed.

Bad:

```python
import torch
from torch import nn

model = nn.Sequential(nn.ZeroPad1d((1, 1)), nn.Conv1d(3, 4, kernel_size=3))
model(torch.randn(2, 3, 8)).square().mean().backward()
```

Good:

```python
import torch
from torch import nn

model = nn.Sequential(nn.ZeroPad1d((2, 0)), nn.Conv1d(3, 4, kernel_size=3))
model(torch.randn(2, 3, 8)).square().mean().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL611",
    "future-leak",
    Severity.ERROR,
    __doc__,
    impact="the model reads what it should predict, so its loss is low and its samples poor",
    help="check the mask's type and diagonal, the padding, and any statistic over time",
)
