"""Backward computes with the incoming gradient, and then ends without a `return`.

With one input, None is a legal answer, so everything before the Function silently stops training.
With more, backward raises.

Bad:

```python
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        grad_x = 2 * grad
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
from gradlint.static.events import AttributeSet, Phase, Write
from gradlint.static.model import FunctionModel, Path
from gradlint.static.source.discover import name_site

RULE = Rule("GL411", "missing-return", Severity.WARNING, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    paths, backward = function.finished_paths, function.definition.backward
    if backward and paths and all(map(_drops_its_result, paths)):
        yield RULE.finding(
            "backward computes with the incoming gradient, but returns nothing",
            subject=function.name,
            location=name_site(backward).location,
            impact="the inputs get no gradient",
            help="return one gradient for each input",
        )


def _drops_its_result(path: Path) -> bool:
    if path.gradients is None or path.gradients.site or path.operands.isdisjoint(path.incoming):
        return False
    # A backward may be there only for what it stores, or passes to other code.
    effects = [*path.all(AttributeSet, Phase.BACKWARD), *path.all(Write, Phase.BACKWARD)]
    return not effects and not path.hands_over_gradient
