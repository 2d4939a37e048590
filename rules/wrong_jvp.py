"""The `jvp` rule is not the derivative of forward, although backward is.

Forward AD, `torch.func.jvp`, `jacfwd` and `hessian` then give wrong numbers without an error.
gradlint evaluates the rule for each input's tangent in turn, as it does backward, and only for a
Function with one output.

Bad:

```python
class Sin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.cos()

    @staticmethod
    def jvp(ctx, tangent):
        (x,) = ctx.saved_tensors
        return x.cos()
```

Good:

```python
class Sin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.cos()

    @staticmethod
    def jvp(ctx, tangent):
        (x,) = ctx.saved_tensors
        return tangent * x.cos()
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Severity
from gradlint.static.model import FunctionModel

RULE = Rule("GL110", "wrong-jvp", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for verdict in function.jvp_verdicts:
        name, problem = verdict.input_name, verdict.problem
        if problem.slot not in problem.gradient.depends_on("grad"):
            detail = f"does not use the tangent of `{name}`"
        elif verdict.factor is not None:
            detail = f"returns {verdict.factor} times the true derivative along `{name}`"
            detail += verdict.factor.legend
        else:
            detail = f"is not the derivative along `{name}`"
        assert problem.path.gradients and problem.path.gradients.site
        yield RULE.finding(
            f"`jvp` {detail}",
            subject=function.name,
            location=problem.path.gradients.site.location,
            evidence={"input": name},
            impact="forward-mode derivatives are silently wrong",
            help="return the sum, over the inputs, of the slope times that input's tangent",
        )
        return
