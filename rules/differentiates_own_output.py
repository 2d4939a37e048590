"""Backward asks autograd for the gradient of the Function's own output.

Once `apply` returns, the output's history is the Function itself, even if forward built a graph
under `enable_grad`. So backward calls itself, until the process runs out of memory or threads.

Bad:

```python
class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return torch.autograd.grad(y, x, grad)
```

Good:

```python
class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            y = x.exp()
        return torch.autograd.grad(y, x, grad)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.events import AttributeSet, Differentiation, Phase
from gradlint.static.model import FunctionModel, Path

RULE = Rule("GL111", "differentiates-own-output", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for call, _, severity in function.faults(_reentries):
        yield RULE.finding(
            "backward differentiates the Function's own output, and so calls itself",
            subject=function.name,
            location=call.site.location,
            impact="backward never returns",
            help="compute the output again from detached inputs, under `torch.enable_grad()`",
            severity=severity,
        )
        return


def _reentries(path: Path) -> list[Differentiation]:
    # An input that is returned keeps its own history; a flag set on ctx may end the recursion.
    outputs = {
        value
        for value in path.output_values
        if value not in path.inputs and not path.is_marked("mark_non_differentiable", value)
    }
    calls = [] if path.all(AttributeSet, Phase.BACKWARD) else path.all(Differentiation)
    return [c for c in calls if c.phase is Phase.BACKWARD and not outputs.isdisjoint(c.roots)]
