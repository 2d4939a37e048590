"""A term of the loss can send no gradient.

It is computed from a parameter through `argmax`, `round`, a comparison, `item`, NumPy, or
`autograd.grad` without `create_graph=True`, so it changes the value of the loss and nothing else.
A term that is detached explicitly is not reported.

Bad:

```python
import torch
from torch import nn

model, labels = nn.Linear(4, 3), torch.tensor([0, 2])
logits = model(torch.randn(2, 4))
loss = nn.functional.cross_entropy(logits, labels)
(loss + logits.argmax(1).float().mean()).backward()
```

Good:

```python
import torch
from torch import nn

model, labels = nn.Linear(4, 3), torch.tensor([0, 2])
logits = model(torch.randn(2, 4))
loss = nn.functional.cross_entropy(logits, labels)
(loss + (logits.softmax(1) @ torch.arange(3.0)).mean()).backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL519",
    "term-without-gradient",
    Severity.WARNING,
    __doc__,
    impact="the model is not trained on this term, whatever weight it is given",
    help="use a smooth stand-in",
)
