"""Backward returns a constant multiple of the true gradient.

A factor or a sign in forward is missing from backward, or the other way round. Nothing fails:
everything before the Function just trains at the wrong rate, or in the wrong direction.

gradlint derives the gradient from forward and compares the two on small tensors, so it does not
matter how the factor is written. If the factor is deliberate, declare it on the class with
`# gradlint: scale=1e-4`. The declaration is verified: any other factor is still an error.

Bad:

```python
class Sharpen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        return scores * 10000

    @staticmethod
    def backward(ctx, grad):
        return grad
```

Good:

```python
class Sharpen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        return scores * 10000

    @staticmethod
    def backward(ctx, grad):
        return grad * 10000
```
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Related, Severity

if TYPE_CHECKING:
    from gradlint.static.derive.verdict import Derivation
    from gradlint.static.model import FunctionModel

RULE = Rule("GL101", "scale-mismatch", Severity.ERROR, __doc__)


def check(function: FunctionModel) -> Iterator[Finding]:
    for verdict in function.verdicts:
        ratio, factor = verdict.measured.factor, verdict.factor
        if not verdict.is_scaled or ratio is None:
            continue
        amount = f"{factor} times" if factor else "a multiple of"
        message = f"backward returns {amount} the true gradient of `{verdict.input_name}`"
        is_number = factor is not None and not factor.powers
        causes = list(_causes(verdict, ratio))[:1] if is_number else []
        if function.intent.scale is not None:
            message += f", but scale={function.intent.scale:g} is declared"
        elif causes:
            message += f": {causes[0].message} on line {causes[0].location.line}"
        message += factor.legend if factor else ""
        repair = (
            f"multiply the gradient by {factor.inverse()}" if factor and ratio else "correct it"
        )
        declaration = f"scale={_short(factor.number)}" if factor and is_number else "surrogate"
        yield RULE.finding(
            message,
            subject=function.name,
            location=verdict.site.location,
            related=causes,
            evidence={
                "input": verdict.input_name,
                "factor": factor.number if factor and is_number else factor and str(factor),
                "declaration": declaration,
            },
            impact="everything before this Function "
            + ("is trained in the wrong direction" if ratio < 0 else "gets a mis-scaled gradient"),
            help=f"{repair}, or declare `# gradlint: {declaration}` on the class",
        )


def _causes(verdict: Derivation, ratio: float) -> Iterator[Related]:
    """The multiplications by a literal that account for the whole ratio."""
    problem = verdict.problem
    for term, site in problem.path.products.items():
        in_forward = term in problem.forward
        if not in_forward and term not in problem.backward:
            continue
        for operand in term.args[term.op == "div" :]:
            number = operand.data
            if operand.op == "const" and type(number) in (int, float) and number:
                effect = 1 / number if in_forward == (term.op == "mul") else number
                if math.isclose(effect, ratio, rel_tol=1e-3):
                    side = "forward" if in_forward else "backward"
                    verb = "multiplies" if term.op == "mul" else "divides"
                    yield Related(site.location, f"{side} {verb} by {number:g}")


def _short(number: float) -> str:
    mantissa, exponent = f"{number:.4e}".split("e")
    return min(f"{number:g}", f"{float(mantissa):g}e{int(exponent)}", key=len)
