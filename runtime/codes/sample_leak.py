"""One sample's output depends on another sample's input.

Checked only under `--expect-independent AXIS`; the examples need `--expect-independent 0`. The
usual causes are a reduction or a softmax over the wrong axis, a `view` in place of a `transpose`,
and a layer that expects time first. Batch normalisation's statistics are left out.

While the module runs, each op that depends on its input also runs on copies, which builds a second
graph. Random gradients go back through it from some indices of the output, in 2 log2(n) passes for
an axis of size n. One under 1e-5 of the largest counts as rounding (1e-3 in float16, 4e-3 in
bfloat16). A leak through `detach` or a step function is still found.

Bad:

```python
import torch
from torch import nn

policy = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=0))
policy(torch.randn(6, 4))[:, 0].log().mean().backward()
```

Good:

```python
import torch
from torch import nn

policy = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=-1))
policy(torch.randn(6, 4))[:, 0].log().mean().backward()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL610",
    "sample-leak",
    Severity.ERROR,
    __doc__,
    impact="a prediction changes with the rest of its batch, so it will differ at inference",
    help="check the op's axis, `batch_first`, and any `view` that should be a `transpose`",
)
