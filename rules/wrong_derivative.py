"""Backward returns something other than the derivative of forward.

The model is trained towards a different objective from the one that its loss shows. gradlint
evaluates forward and backward on small tensors and reports only if they disagree for every shape
that fits the code. If the gradient is not meant to be the derivative, declare
`# gradlint: surrogate` on the class; if it is approximate, `# gradlint: rtol=1e-2`; if
it is only meant for some inputs, their domain, as in `# gradlint: domain[A]=symmetric`.

It is only a note if forward factorises a matrix, as such backwards are often regularised on
purpose, or if forward needs a square matrix and the gradient is right whenever that is symmetric,
positive definite or triangular.

Bad:

```python
class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.tanh(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * (1 - y)
```

Good:

```python
class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.tanh(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * (1 - y * y)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.catalog import Rule
from gradlint.core.domains import spelled
from gradlint.core.findings import Finding, Related, Severity
from gradlint.static.model import FunctionModel

RULE = Rule("GL102", "wrong-derivative", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for verdict in function.verdicts:
        name = verdict.input_name
        if not verdict.is_wrong or not verdict.problem.gradient.depends_on("grad"):
            continue
        witness = function.witness(verdict)
        detail = f"is not the derivative: {witness}" if witness else "is not the derivative"
        at, got, true = witness.worst if witness else (None, None, None)
        point = witness and {"inputs": witness.inputs, "incoming": witness.incoming}
        outputs = verdict.problem.path.outputs
        computed = [outputs.site] if outputs and outputs.site else []
        condition, declaration, problem = "", "surrogate", verdict.problem
        if explaining := function.domain_that_explains(verdict):
            matrix, domain = explaining
            condition = f"if `{matrix}` is always {domain}, "
            declaration = spelled(matrix, [domain])
        may_be_meant = problem.has_factorisation or (explaining and problem.is_matrix_function)
        advice = f"{condition}declare `# gradlint: {declaration}`"
        yield RULE.finding(
            f"the gradient of `{name}` {detail}",
            subject=function.name,
            location=verdict.site.location,
            related=[Related(site.location, "forward returns this") for site in computed],
            evidence={
                "input": name,
                "at": at,
                "got": got,
                "expected": true,
                "point": point,
                "declaration": declaration,
            },
            impact="the optimiser follows a direction that is not the slope of the loss",
            help=f"correct the formula, or {advice} on the class",
            severity=Severity.NOTE if may_be_meant else None,
        )
