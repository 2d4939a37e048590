"""One of PyTorch's own backwards is wrong for these arguments.

The fault is PyTorch's, and the finding names its version. It is placed at your line because
that is where it can be avoided. Some differ from the derivative by design, and are checked against
their intent: `padding_idx`, `scale_grad_by_freq`, `cholesky`, `eigh` and `ctc_loss`. Hard
`gumbel_softmax` and the fake quantisers count as surrogates, with no finding.

In torch 2.13.0 these are wrong on PyTorch's own operator samples, as `gradcheck` confirms:

| Op | Fault |
|---|---|
| `as_strided_scatter` | The base's gradient is masked the wrong way round |
| `max_unpool1d`, `2d`, `3d` | With duplicate indices, the overwritten inputs get gradient too |
| `normal` | The mean and the deviation get zeros |
| `native_group_norm` | The reciprocal deviation's gradient is dropped unless the mean is used |
| `linalg.pinv(hermitian=True)` | Forward reads one triangle, and backward the whole matrix |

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
