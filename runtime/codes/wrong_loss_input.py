"""A loss is given probabilities where it expects logits or log-probabilities.

`cross_entropy` applies a softmax of its own, and `binary_cross_entropy_with_logits` a sigmoid.
`nll_loss` and `kl_div` take the logarithm for granted.

Bad:

```python
import torch
from torch import nn

logits, labels = nn.Linear(4, 3)(torch.randn(2, 4)), torch.tensor([0, 2])
nn.functional.cross_entropy(logits.softmax(1), labels).backward()
```

Good:

```python
import torch
from torch import nn

logits, labels = nn.Linear(4, 3)(torch.randn(2, 4)), torch.tensor([0, 2])
nn.functional.cross_entropy(logits, labels).backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL638",
    "wrong-loss-input",
    Severity.WARNING,
    __doc__,
    impact="the gradient is not that of the intended loss, and training stalls early",
    help="pass the logits as they are",
)
