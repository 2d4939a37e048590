"""Backward returns more gradients than forward has inputs.

Surplus trailing Nones are fine, but any other surplus value raises. Often a None was put first for
ctx, which takes no slot.

Bad:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return None, 2 * grad
```

Good:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.output.text import counted
from gradlint.static.model import FunctionModel

RULE = Rule("GL403", "too-many-gradients", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    count = len(function.inputs)
    for path in [] if function.has_star_inputs else function.finished_paths:
        assert path.gradients
        slots = path.gradients.slots or []
        for slot in range(count, len(slots)):
            if slots[slot].is_surely_tensor or (slots[slot].is_const and not slots[slot].is_none):
                yield RULE.finding(
                    f"backward returns {len(slots)} gradients for {counted(count, 'input')}",
                    subject=function.name,
                    location=path.gradients.site_of(slot).location,
                    evidence={"returned": len(slots), "inputs": count},
                    impact="backward raises",
                    help="return one value for each of forward's inputs; ctx takes none",
                )
                return
